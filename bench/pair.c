#include "pair.h"

#include <dirent.h>
#include <errno.h>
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

bool pair_leads = true;
static pid_t follower;
static int channel = -1;
static cpu_set_t allowed_cpus;

void pair_fail(const char *file, int line, const char *what)
{
	fprintf(stderr, "%s:%d: in the %s process, this failed: %s (errno: %s)\n", file, line,
		pair_leads ? "first" : "second", what, strerror(errno));
	exit(1);
}

void pair_start(void)
{
	int channels[2];

	CHECK(!sched_getaffinity(0, sizeof(allowed_cpus), &allowed_cpus));
	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, channels));
	follower = fork();
	CHECK(follower >= 0);
	pair_leads = follower;
	if (!pair_leads)
		prctl(PR_SET_PDEATHSIG, SIGKILL);
	channel = channels[pair_leads];
	close(channels[!pair_leads]);
}

int pair_finish(void)
{
	int status = 0;

	pair_meet();
	return pair_leads && (waitpid(follower, &status, 0) != follower || status);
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

static void make_ready(struct ibv_qp *qp, const struct endpoint *peer)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = PORT,
		.qp_access_flags = PAIR_ACCESS,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = (uint32_t)peer->number,
		.ah_attr = {.is_global = 1,
			    .grh = {.dgid = peer->gid, .hop_limit = 1},
			    .port_num = PORT},
		.max_rd_atomic = 1,
		.max_dest_rd_atomic = 1,
		.min_rnr_timer = 12,
		.timeout = 18,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};

	CHECK(!ibv_modify_qp(qp, &attr,
			     IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(qp, &attr,
			     IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &attr,
			     IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				     IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

void pair_connect(struct ibv_pd *pd, struct ibv_cq *cq, struct ibv_qp **qps, int count)
{
	struct endpoint own[PAIR_BATCH] = {0}, peers[PAIR_BATCH];

	for (int i = 0; i < count; i++) {
		struct ibv_qp_init_attr attributes = pair_qp_attributes(cq);

		qps[i] = ibv_create_qp(pd, &attributes);
		CHECK(qps[i] && !ibv_query_gid(pd->context, PORT, 0, &own[i].gid));
		own[i].number = qps[i]->qp_num;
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
