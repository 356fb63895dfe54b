#include "pair.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { PORT = 1, QUEUE_DEPTH = 2, PATIENCE_SECONDS = 60, POLLS_PER_LOOK = 4096 };
enum { MEETING_PORT = 18516, READS_IN_FLIGHT = 16, MOST_CHILDREN = 64 };

bool pair_leads = true;
static pid_t child_ids[MOST_CHILDREN];
static int children, channel = -1;
static cpu_set_t allowed_cpus;

void pair_fail(const char *file, int line, const char *what)
{
	fprintf(stderr, "%s:%d: in the %s process, this failed: %s (errno: %s)\n", file, line,
		pair_leads ? "first" : "second", what, strerror(errno));
	exit(1);
}

/* True in the child. */
static bool fork_child(void)
{
	CHECK(children < MOST_CHILDREN);

	pid_t child = fork();

	CHECK(child >= 0);
	if (!child)
		prctl(PR_SET_PDEATHSIG, SIGKILL);
	child_ids[children] = child;
	children = child ? children + 1 : 0;
	return !child;
}

void pair_start(void)
{
	int channels[2];

	CHECK(!sched_getaffinity(0, sizeof(allowed_cpus), &allowed_cpus));
	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, channels));
	pair_leads = !fork_child();
	channel = channels[pair_leads];
	close(channels[!pair_leads]);
}

void pair_start_apart(const char *address, long count)
{
	struct sockaddr_in at = {.sin_family = AF_INET, .sin_port = htons(MEETING_PORT)};
	int listener = -1, on = 1;

	pair_leads = address;
	if (address) {
		CHECK(inet_pton(AF_INET, address, &at.sin_addr) == 1);
	} else {
		listener = socket(AF_INET, SOCK_STREAM, 0);
		setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
		CHECK(!bind(listener, (struct sockaddr *)&at, sizeof(at)) &&
		      !listen(listener, (int)count));
	}
	while (--count && !fork_child())
		continue;
	channel = address ? socket(AF_INET, SOCK_STREAM, 0) : accept(listener, NULL, NULL);
	CHECK(channel >= 0 && (!address || !connect(channel, (struct sockaddr *)&at, sizeof(at))));
	setsockopt(channel, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

int pair_finish(void)
{
	int status = 0;

	pair_meet();
	for (; children && !status; children--)
		CHECK(waitpid(child_ids[children - 1], &status, 0) > 0);
	return !!status;
}

void pair_swap(const void *mine, void *theirs, size_t length)
{
	CHECK(send(channel, mine, length, MSG_NOSIGNAL) == (ssize_t)length);
	CHECK(recv(channel, theirs, length, MSG_WAITALL) == (ssize_t)length);
}

void pair_meet(void)
{
	char byte = 0;

	pair_swap(&byte, &byte, 1);
}

void pair_pin(bool pinned)
{
	cpu_set_t cpus = allowed_cpus;
	int rank = 0;

	for (int cpu = 0; pinned && CPU_COUNT(&allowed_cpus) > 1 && cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &allowed_cpus) && rank++ != pair_leads)
			CPU_CLR(cpu, &cpus);
	CHECK(!sched_setaffinity(0, sizeof(cpus), &cpus));
}

struct ibv_context *pair_open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;

	CHECK(devices && devices[0]);
	context = ibv_open_device(devices[0]);
	CHECK(context);
	ibv_free_device_list(devices);
	return context;
}

struct ibv_qp_init_attr pair_qp_attributes(struct ibv_cq *cq)
{
	return (struct ibv_qp_init_attr){
		.send_cq = cq,
		.recv_cq = cq,
		.cap = {QUEUE_DEPTH, QUEUE_DEPTH, 1, 1, PAIR_INLINE},
		.qp_type = IBV_QPT_RC,
	};
}

struct endpoint {
	union ibv_gid gid;
	uint64_t number;
};

static struct endpoint endpoint_of(struct ibv_qp *qp)
{
	struct endpoint own = {.number = qp->qp_num};

	CHECK(!ibv_query_gid(qp->context, PORT, 0, &own.gid));
	return own;
}

static struct pair_destination make_ready(struct ibv_qp *qp, const struct endpoint *peer)
{
	static const struct {
		enum ibv_qp_state state;
		int always, if_reliable, if_datagram;
	} steps[] = {
		{IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT, IBV_QP_ACCESS_FLAGS, IBV_QP_QKEY},
		{IBV_QPS_RTR, 0,
		 IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		 0},
		{IBV_QPS_RTS, IBV_QP_SQ_PSN,
		 IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC, 0},
	};
	bool is_reliable = qp->qp_type == IBV_QPT_RC;
	struct pair_destination destination = {.number = (uint32_t)peer->number};
	struct ibv_qp_attr attr = {
		.qkey = PAIR_QKEY,
		.port_num = PORT,
		.qp_access_flags = PAIR_ACCESS,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = (uint32_t)peer->number,
		.ah_attr = {.is_global = 1,
			    .grh = {.dgid = peer->gid, .hop_limit = 1},
			    .port_num = PORT},
		.max_rd_atomic = READS_IN_FLIGHT,
		.max_dest_rd_atomic = READS_IN_FLIGHT,
		.min_rnr_timer = 12,
		.timeout = 18,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};

	for (size_t i = 0; i < sizeof(steps) / sizeof(*steps); i++) {
		attr.qp_state = steps[i].state;
		CHECK(!ibv_modify_qp(
			qp, &attr,
			IBV_QP_STATE | steps[i].always |
				(is_reliable ? steps[i].if_reliable : steps[i].if_datagram)));
	}
	if (!is_reliable)
		CHECK(destination.ah = ibv_create_ah(qp->pd, &attr.ah_attr));
	return destination;
}

struct pair_destination pair_link(struct ibv_qp *qp)
{
	struct endpoint own = endpoint_of(qp), peer;

	pair_swap(&own, &peer, sizeof(own));
	return make_ready(qp, &peer);
}

void pair_connect(struct ibv_pd *pd, struct ibv_cq *cq, struct ibv_qp **qps, int count)
{
	struct endpoint own[PAIR_BATCH] = {0}, peers[PAIR_BATCH];

	for (int i = 0; i < count; i++) {
		struct ibv_qp_init_attr attributes = pair_qp_attributes(cq);

		qps[i] = ibv_create_qp(pd, &attributes);
		CHECK(qps[i]);
		own[i] = endpoint_of(qps[i]);
	}
	pair_swap(own, peers, sizeof(own));
	for (int i = 0; i < count; i++)
		make_ready(qps[i], &peers[i]);
}

void pair_post_receive(struct ibv_qp *qp, const struct ibv_mr *mr, void *bytes, uint32_t length)
{
	struct ibv_sge piece = {(uintptr_t)bytes, length, mr->lkey};
	struct ibv_recv_wr request = {.sg_list = &piece, .num_sge = 1}, *bad;

	CHECK(!ibv_post_recv(qp, &request, &bad));
}

/* Now and then it gives way, in case the two processes share a CPU. */
static void check_patience(double *deadline)
{
	if (!*deadline)
		*deadline = pair_seconds() + PATIENCE_SECONDS;
	CHECK(pair_seconds() < *deadline);
	sched_yield();
}

void pair_await(struct ibv_cq *cq, int completions)
{
	double deadline = 0;

	for (unsigned polls = 1; completions; polls++) {
		struct ibv_wc completion;
		int count = ibv_poll_cq(cq, 1, &completion);

		CHECK(count >= 0);
		if (count && completion.status)
			pair_fail(__FILE__, __LINE__, ibv_wc_status_str(completion.status));
		completions -= count;
		if (polls % POLLS_PER_LOOK == 0)
			check_patience(&deadline);
	}
}

void pair_take_event(struct ibv_comp_channel *events)
{
	struct ibv_cq *cq;
	void *context;

	CHECK(!ibv_get_cq_event(events, &cq, &context));
	ibv_ack_cq_events(cq, 1);
	CHECK(!ibv_req_notify_cq(cq, 0));
}

static int by_value(const void *a, const void *b)
{
	double x = *(const double *)a, y = *(const double *)b;

	return (x > y) - (x < y);
}

void pair_sort(double *figures, size_t count)
{
	qsort(figures, count, sizeof(*figures), by_value);
}

double pair_seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Counts a file's lines, and reads the number after `label` where one starts with it. */
static long scan(const char *path, const char *label, long *number)
{
	FILE *file = fopen(path, "re");
	char line[4352];
	long lines = 0;

	CHECK(file);
	for (; fgets(line, sizeof(line), file); lines++)
		if (label && !strncmp(line, label, strlen(label)))
			*number = strtol(line + strlen(label), NULL, 10);
	fclose(file);
	return lines;
}

struct footprint pair_footprint(void)
{
	struct footprint footprint = {.mappings = scan("/proc/self/maps", NULL, NULL)};
	DIR *descriptors = opendir("/proc/self/fd");

	CHECK(descriptors);
	for (struct dirent *entry; (entry = readdir(descriptors));)
		footprint.descriptors += entry->d_name[0] != '.';
	closedir(descriptors);
	scan("/proc/self/smaps_rollup", "Rss:", &footprint.resident_bytes);
	footprint.resident_bytes *= 1024;
	return footprint;
}

long pair_parse(const char *text, long least, long most)
{
	char *end;
	long value = strtol(text, &end, 10);

	return end == text || *end || value < least || value > most ? -1 : value;
}
