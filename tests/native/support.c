#include "support.h"

#include "../quiet.h"

#include <arpa/inet.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { QUEUE_DEPTH = 64 };

roi_client *client;
roi_device *device;
roi_device_attr limits;
roi_pd *pd;
char home[INET_ADDRSTRLEN];
roi_route home_route;

void expect_status(roi_status wanted, roi_status got, const char *call, const char *file, int line)
{
	if (got == wanted)
		return;
	print_error("%s gave \"%s\" and not \"%s\": %s\n", call, roi_status_text(got),
		    roi_status_text(wanted), roi_last_error());
	_fail(file, line);
}

void assert_error_names(const char *text)
{
	if (!strstr(roi_last_error(), text))
		fail_msg("\"%s\" does not name \"%s\"", roi_last_error(), text);
}

static void find_home(void)
{
	roi_gid_entry entry = {.size = sizeof(entry)};
	roi_port_attr port = {.size = sizeof(port)};

	*home = '\0';
	OK(roi_port_query(device, &port));
	for (uint32_t i = 0; i < port.gids && strcmp(home, "127.0.0.1") != 0; i++) {
		struct in6_addr address;

		if (roi_gid_query(device, i, &entry))
			continue;
		memcpy(&address, &entry.gid, sizeof(address));
		if (IN6_IS_ADDR_V4MAPPED(&address)) {
			inet_ntop(AF_INET, &entry.gid.raw[12], home, sizeof(home));
			home_route =
				(roi_route){.gid = entry.gid, .source_gid_index = i, .hop_limit = 1};
		}
	}
}

int open_device(void **state)
{
	(void)state;
	limits.size = sizeof(limits);
	OK(roi_attach(&ROI_CLIENT(.name = "test"), &client));
	OK(roi_device_open(client, NULL, &device));
	OK(roi_device_query(device, &limits));
	OK(roi_pd_create(device, &pd));
	find_home();
	return 0;
}

int close_device(void **state)
{
	(void)state;
	OK(roi_pd_destroy(pd));
	OK(roi_device_close(device));
	OK(roi_detach(client));
	return 0;
}

static void skip_unless(bool able, const char *why)
{
	if (able)
		return;
	print_message("%s %s\n", limits.name, why);
	skip();
}

void need(uint32_t flags)
{
	skip_unless((limits.flags & flags) == flags, "does not report what this test needs");
}

void need_dma_regions(void)
{
	skip_unless(limits.flags2 & ROI_HCA2_DMA_MR, "has no DMA regions");
}

void need_soft_driver(void)
{
	skip_unless(!strcmp(limits.name, "roi0"), "is not the software device");
}

void end_open(struct end *end, roi_qp_type type, const roi_cq_attr *cq)
{
	roi_cq_attr cq_attr = cq ? *cq : (roi_cq_attr){.size = sizeof(cq_attr)};

	*end = (struct end){.buffer = calloc(1, BUFFER_SIZE)};
	cq_attr.entries = 4 * QUEUE_DEPTH;
	OK(roi_cq_create(device, &cq_attr, &end->cq));

	roi_qp_attr qp =
		ROI_STRUCT(roi_qp_attr, .type = type, .send_cq = end->cq, .receive_cq = end->cq,
			   .send_requests = QUEUE_DEPTH, .receive_requests = QUEUE_DEPTH,
			   .send_sge = limits.max_send_sge, .receive_sge = 4, .context = end);
	roi_mr_attr mr = ROI_STRUCT(roi_mr_attr, .address = end->buffer, .length = BUFFER_SIZE,
				    .access = ALL_RIGHTS |
					      (limits.flags & ROI_HCA_WINDOWS ? ROI_ACCESS_BIND : 0));
	OK(roi_qp_create(pd, &qp, &end->qp));
	OK(roi_mr_register(pd, &mr, &end->mr));
}

void end_close(struct end *end)
{
	if (end->connection)
		OK(roi_connection_destroy(end->connection));
	if (end->qp)
		OK(roi_qp_destroy(end->qp));
	if (end->cq)
		OK(roi_cq_destroy(end->cq));
	OK(roi_mr_deregister(end->mr));
	free(end->buffer);
}

roi_sge end_sge(const struct end *end, size_t offset, uint32_t length)
{
	return (roi_sge){(uintptr_t)end->buffer + offset, length, roi_mr_local_key(end->mr)};
}

uint16_t port_of(roi_connection *connection)
{
	roi_connection_info info = {.size = sizeof(info)};
	struct sockaddr_in local;

	OK(roi_connection_query(connection, &info));
	memcpy(&local, &info.local, sizeof(local));
	return ntohs(local.sin_port);
}

roi_connection *listen_at_home(uint16_t *port)
{
	roi_connection *listener;

	OK(roi_listen(device, home, 0, NULL, &listener));
	*port = port_of(listener);
	return listener;
}

struct sockaddr_in ipv4_address(const char *text, uint16_t port)
{
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};

	assert_int_equal(inet_pton(AF_INET, text, &address.sin_addr), 1);
	return address;
}

roi_event await_event(roi_event_code code, roi_connection *connection)
{
	roi_event event = {.size = sizeof(event)};

	do
		OK(roi_event_get(client, PATIENCE_MS, &event));
	while (event.code != code || (connection && event.connection != connection));
	return event;
}

void pair_connect(struct pair *pair)
{
	uint16_t port;
	roi_connection *listener = listen_at_home(&port);
	struct sockaddr_in address = ipv4_address(home, port);

	pair->a.peer = &pair->b;
	pair->b.peer = &pair->a;
	OK(roi_connection_create(device, NULL, &pair->a.connection));
	OK(roi_connection_dial(pair->a.connection, (struct sockaddr *)&address,
			       &ROI_STRUCT(roi_connect_params, .qp = pair->a.qp)));
	OK(roi_next_request(listener, PATIENCE_MS, &pair->b.connection));
	OK(roi_connection_accept(pair->b.connection,
				 &ROI_STRUCT(roi_connect_params, .qp = pair->b.qp)));
	await_event(ROI_CONNECTED_EVENT, NULL);
	await_event(ROI_CONNECTED_EVENT, NULL);
	OK(roi_connection_destroy(listener));
}

void pair_open(struct pair *pair, roi_qp_type type)
{
	end_open(&pair->a, type, NULL);
	end_open(&pair->b, type, NULL);
	pair_connect(pair);
}

void pair_close(struct pair *pair)
{
	end_close(&pair->a);
	end_close(&pair->b);
}

void post_receive(struct end *end, roi_sge sge)
{
	OK(roi_post_receive(end->qp, &(roi_receive){.sge = &sge, .sge_count = 1}, 1, NULL));
}

void post_send(struct end *end, roi_sge sge)
{
	roi_send request = {
		.opcode = ROI_OP_SEND, .flags = ROI_SEND_SIGNALED, .sge = &sge, .sge_count = 1};

	OK(roi_post_send(end->qp, &request, 1, NULL));
}

roi_completion next_completion(roi_cq *cq)
{
	roi_completion completion;

	OK(roi_cq_wait(cq, PATIENCE_MS, &completion));
	return completion;
}

/* The peer's accesses are ordered with ours through the link, where ThreadSanitizer cannot follow.
 * A query takes the peer's lock, and so shows it that order. */
static void meet_peer(const struct end *end)
{
#ifdef __SANITIZE_THREAD__
	if (end->peer)
		OK(roi_qp_query(end->peer->qp, NULL, &(roi_qp_params){.size = sizeof(roi_qp_params)}));
#endif
	(void)end;
}

roi_wc_status perform(struct end *end, roi_send request)
{
	request.flags |= ROI_SEND_SIGNALED;
	meet_peer(end);
	OK(roi_post_send(end->qp, &request, 1, NULL));

	roi_wc_status status = next_completion(end->cq).status;
	meet_peer(end);
	return status;
}

roi_wc_status transfer(struct end *end, roi_opcode opcode, roi_sge local, uint64_t address,
		       uint32_t key)
{
	return perform(end, (roi_send){.opcode = opcode,
				       .sge = &local,
				       .sge_count = 1,
				       .remote_key = key,
				       .remote_address = address});
}

void fill(void *bytes, size_t length, unsigned seed)
{
	for (size_t i = 0; i < length; i++) {
		seed = seed * 1103515245 + 12345;
		((uint8_t *)bytes)[i] = (uint8_t)(seed >> 24 | 1);
	}
}

bool comes_within(sem_t *signal, int milliseconds)
{
	struct timespec until;

	clock_gettime(CLOCK_REALTIME, &until);
	until.tv_nsec += milliseconds % 1000 * 1000000L;
	until.tv_sec += milliseconds / 1000 + until.tv_nsec / 1000000000;
	until.tv_nsec %= 1000000000;
	return sem_timedwait(signal, &until) == 0;
}

bool readable_within(int fd, int milliseconds)
{
	return poll(&(struct pollfd){fd, POLLIN, 0}, 1, milliseconds) == 1;
}

int run_in_child(int (*body)(void))
{
	pid_t child = fork_when_quiet();
	int status;

	if (child == 0)
		_exit(body());
	assert_int_equal(waitpid(child, &status, 0), child);
	return status;
}

int restart_in_namespace(const char *program)
{
	char *user = geteuid() ? "--map-root-user" : "--net";
	char probe[128];

	snprintf(probe, sizeof(probe),
		 "PATH=$PATH:/usr/sbin:/sbin unshare --net %s ip link add type veth", user);
	if (system(probe) != 0) {
		puts("skipped: this needs iproute2, veth, and root or user namespaces");
		return SKIPPED;
	}
	execlp("unshare", "unshare", "--net", user, program, "inside", NULL);
	return 1;
}
