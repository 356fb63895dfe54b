/* A server for any number of clients in one epoll loop. It answers each message in capitals.
 *
 *   epoll_server                serves on port 7472
 *   epoll_server HOST WORD...   sends each word there, and prints the answers */
#include <ctype.h>
#include <err.h>
#include <errno.h>
#include <roi/roi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define CHECK(call) ((call) == ROI_OK ? (void)0 : errx(1, "%s", roi_last_error()))

enum { PORT = 7472, LONGEST = 1024 };

struct peer {
	roi_connection *connection;
	roi_cq *cq;
	roi_qp *qp;
	char message[LONGEST];
};

static roi_client *client;
static roi_device *device;
static roi_pd *pd;
static uint32_t key; /* for any address in this process, so no buffer needs registering */

static roi_status open_peer(struct peer *peer, roi_notifier *notifier)
{
	roi_cq_attr cq = ROI_STRUCT(roi_cq_attr, .entries = 2, .notifier = notifier, .context = peer);
	roi_status status = roi_cq_create(device, &cq, &peer->cq);
	roi_qp_attr qp = ROI_STRUCT(roi_qp_attr, .flags = ROI_QP_SIGNAL_ALL, .send_cq = peer->cq,
				    .receive_cq = peer->cq, .send_requests = 1, .receive_requests = 1,
				    .send_sge = 1, .receive_sge = 1);

	return status ? status : roi_qp_create(pd, &qp, &peer->qp);
}

/* Events and notifications that still wait go with their objects. */
static void close_peer(struct peer *peer)
{
	roi_connection_destroy(peer->connection);
	if (peer->qp)
		roi_qp_destroy(peer->qp);
	if (peer->cq)
		roi_cq_destroy(peer->cq);
	free(peer);
}

static roi_status post_receive(struct peer *peer)
{
	roi_sge room = {(uintptr_t)peer->message, LONGEST, key};

	return roi_post_receive(peer->qp, &(roi_receive){.sge = &room, .sge_count = 1}, 1, NULL);
}

static roi_status post_send(struct peer *peer, const char *text, uint32_t length)
{
	roi_sge data = {(uintptr_t)text, length, key};

	return roi_post_send(peer->qp, &(roi_send){.opcode = ROI_OP_SEND, .sge = &data, .sge_count = 1},
			     1, NULL);
}

static void welcome(roi_connection *request, roi_notifier *notifier)
{
	struct peer *peer = calloc(1, sizeof(*peer));

	if (!peer) {
		roi_connection_destroy(request);
		return;
	}
	peer->connection = request;
	roi_connection_set_context(request, peer);
	if (open_peer(peer, notifier) || roi_cq_arm(peer->cq, false) ||
	    roi_connection_accept(request, &ROI_STRUCT(roi_connect_params, .qp = peer->qp)) ||
	    post_receive(peer)) {
		warnx("%s", roi_last_error());
		close_peer(peer);
	}
}

static void take_events(roi_notifier *notifier)
{
	roi_event event = {.size = sizeof(event)};

	while (roi_event_get(client, 0, &event) == ROI_OK) {
		if (event.code == ROI_CONNECT_REQUEST_EVENT)
			welcome(event.connection, notifier);
		else if (event.code == ROI_DISCONNECTED_EVENT || event.code == ROI_CONNECT_FAILED_EVENT)
			close_peer(event.context);
	}
}

/* The one buffer takes turns. A message that comes early waits for the next receive. */
static roi_status advance(struct peer *peer, const roi_completion *done)
{
	if (done->opcode == ROI_OP_SEND)
		return post_receive(peer);
	for (uint32_t i = 0; i < done->length; i++)
		peer->message[i] = (char)toupper((unsigned char)peer->message[i]);
	return post_send(peer, peer->message, done->length);
}

static void take_completions(roi_notifier *notifier)
{
	roi_completion done;
	uint32_t count;
	void *context;
	roi_cq *cq;

	while (roi_notifier_get(notifier, 0, &cq, &context) == ROI_OK) {
		struct peer *peer = context;

		/* Arm first, so that nothing slips in after the last poll. */
		CHECK(roi_cq_arm(cq, false));
		while (roi_cq_poll(cq, &done, 1, &count) == ROI_OK && count)
			if (done.status != ROI_WC_OK || advance(peer, &done))
				roi_connection_disconnect(peer->connection);
	}
}

static void serve(void)
{
	struct epoll_event ready = {.events = EPOLLIN};
	int poller = epoll_create1(0);
	roi_connection *listener;
	roi_notifier *notifier;

	CHECK(roi_notifier_create(device, &notifier));
	CHECK(roi_listen(device, NULL, PORT, NULL, &listener));
	if (epoll_ctl(poller, EPOLL_CTL_ADD, roi_event_fd(client), &ready) < 0 ||
	    epoll_ctl(poller, EPOLL_CTL_ADD, roi_notifier_fd(notifier), &ready) < 0)
		err(1, "epoll_ctl");
	while (epoll_wait(poller, &ready, 1, -1) >= 0 || errno == EINTR) {
		take_events(notifier);
		take_completions(notifier);
	}
	err(1, "epoll_wait");
}

/* A peer's text must not steer the terminal. */
static void print_safely(const char *text, uint32_t length)
{
	for (uint32_t i = 0; i < length; i++)
		putchar(isprint((unsigned char)text[i]) ? text[i] : '?');
	putchar('\n');
}

static void ask(const char *host, char **words)
{
	static struct peer server;
	roi_completion done;

	CHECK(open_peer(&server, NULL));
	CHECK(roi_connect(device, host, PORT, NULL, &ROI_STRUCT(roi_connect_params, .qp = server.qp),
			  &server.connection));
	for (; *words; words++) {
		CHECK(post_receive(&server));
		CHECK(post_send(&server, *words, (uint32_t)strlen(*words)));
		for (int i = 0; i < 2; i++) {
			CHECK(roi_cq_wait(server.cq, 5000, &done));
			if (done.status != ROI_WC_OK)
				errx(1, "%s", roi_wc_status_text(done.status));
			if (done.opcode == ROI_OP_RECEIVE)
				print_safely(server.message, done.length);
		}
	}
	CHECK(roi_connection_disconnect(server.connection));
}

int main(int argc, char **argv)
{
	static roi_mr *everything;

	CHECK(roi_attach(&ROI_CLIENT(.name = "epoll server"), &client));
	CHECK(roi_device_open(client, NULL, &device));
	CHECK(roi_pd_create(device, &pd));
	CHECK(roi_mr_register_dma(pd, 0, 0, ROI_ACCESS_LOCAL_WRITE, &everything));
	key = roi_mr_local_key(everything);
	if (argc > 1)
		ask(argv[1], argv + 2);
	else
		serve();
	return 0;
}
