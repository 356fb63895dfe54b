/* Connects, transfers and disconnects for a given time, by hand and through rdma_cm, and fails unless
 * both processes' memory, mappings and descriptors stay flat. */
#include "pair.h"

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	PAIRS = 8,
	MOST_BYTES = 1 << 20,
	CHECKPOINTS = 10,
	WARM_ROUNDS = 64,
	WARM_CHECKPOINTS = 2,
	/* What allocators and caches may keep. */
	SLACK_BYTES = 1 << 20,
	SLACK_MAPPINGS = 8,
	SETTLE_STEP_US = 20000,
	SETTLE_STEPS = 500,
};

/* A sanitizer holds on to what is freed, and finds leaked memory by itself. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
static const bool judges_memory = false;
#else
static const bool judges_memory = true;
#endif

static struct {
	uint8_t source[MOST_BYTES], received[MOST_BYTES], written[MOST_BYTES], fetched[MOST_BYTES];
} memory;

/* Everything in a round is made anew. */
struct round {
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	uint32_t peer_key;
};

static struct ibv_context *device, **cm_devices;
static struct rdma_cm_id *listener;
static struct sockaddr_in meeting_place = {.sin_family = AF_INET};
static uint64_t seed = 1; /* the two processes draw the same numbers */
static long connections;

static uint32_t next_random(void)
{
	seed = seed * 6364136223846793005U + 1442695040888963407U;
	return (uint32_t)(seed >> 33);
}

static struct round open_round(struct ibv_context *context)
{
	struct round round = {ibv_alloc_pd(context), ibv_create_cq(context, 4, NULL, NULL, 0), NULL, 0};

	CHECK(round.pd && round.cq);
	round.mr = ibv_reg_mr(round.pd, &memory, sizeof(memory), PAIR_ACCESS);
	CHECK(round.mr);
	pair_swap(&round.mr->rkey, &round.peer_key, sizeof(round.peer_key));
	return round;
}

static void close_round(const struct round *round)
{
	CHECK(!ibv_dereg_mr(round->mr) && !ibv_destroy_cq(round->cq) && !ibv_dealloc_pd(round->pd));
}

/* After fork(), `memory` has one address in both processes. */
static void post(const struct round *round, struct ibv_qp *qp, enum ibv_wr_opcode opcode,
		 const uint8_t *local, uint32_t length)
{
	struct ibv_sge piece = {(uintptr_t)local, length, round->mr->lkey};
	struct ibv_send_wr *bad, request = {
					 .sg_list = &piece,
					 .num_sge = 1,
					 .opcode = opcode,
					 .send_flags = IBV_SEND_SIGNALED,
					 .wr.rdma = {(uintptr_t)memory.written, round->peer_key},
				 };

	CHECK(!ibv_post_send(qp, &request, &bad));
}

static void transfer(const struct round *round, struct ibv_qp *qp)
{
	uint32_t most = (MOST_BYTES / 2) >> next_random() % 18, length = 1 + next_random() % most;
	const uint8_t *bytes = memory.source + next_random() % (MOST_BYTES - length);

	pair_post_receive(qp, round->mr, memory.received, length);
	pair_meet();
	post(round, qp, IBV_WR_SEND, bytes, length);
	pair_await(round->cq, 2);
	post(round, qp, IBV_WR_RDMA_WRITE, bytes, length);
	pair_await(round->cq, 1);
	post(round, qp, IBV_WR_RDMA_READ, memory.fetched, length);
	pair_await(round->cq, 1);
	pair_meet();
	CHECK(!memcmp(memory.received, bytes, length) && !memcmp(memory.fetched, bytes, length));
	connections++;
}

static void round_by_hand(void)
{
	struct round round = open_round(device);
	struct ibv_qp *qps[PAIRS];

	pair_connect(round.pd, round.cq, qps, PAIRS);
	for (int i = 0; i < PAIRS; i++)
		transfer(&round, qps[i]);
	for (int i = 0; i < PAIRS; i++)
		CHECK(!ibv_destroy_qp(qps[i]));
	close_round(&round);
}

static struct rdma_cm_id *await_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	do {
		CHECK(!rdma_get_cm_event(channel, &event));
		if (event->event != type && event->event != RDMA_CM_EVENT_TIMEWAIT_EXIT)
			pair_fail(__FILE__, __LINE__, rdma_event_str(event->event));
		id = event->event == type ? event->id : NULL;
		CHECK(!rdma_ack_cm_event(event));
	} while (!id);
	return id;
}

static struct rdma_cm_id *resolve(struct rdma_event_channel *channel)
{
	enum { TIMEOUT_MS = 10000 };
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	CHECK(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&meeting_place, TIMEOUT_MS));
	await_event(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
	CHECK(!rdma_resolve_route(id, TIMEOUT_MS));
	return await_event(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

static void round_by_cm(void)
{
	struct rdma_event_channel *channel = listener->channel;
	struct round round = open_round(cm_devices[0]);
	struct ibv_qp_init_attr attributes = pair_qp_attributes(round.cq);
	struct rdma_conn_param terms = {
		.responder_resources = 1, .initiator_depth = 1, .rnr_retry_count = 7};
	struct rdma_cm_id *id =
		pair_leads ? resolve(channel) : await_event(channel, RDMA_CM_EVENT_CONNECT_REQUEST);

	CHECK(!rdma_create_qp(id, round.pd, &attributes));
	CHECK(!(pair_leads ? rdma_connect : rdma_accept)(id, &terms));
	await_event(channel, RDMA_CM_EVENT_ESTABLISHED);
	transfer(&round, id->qp);
	if (pair_leads == next_random() % 2)
		CHECK(!rdma_disconnect(id));
	await_event(channel, RDMA_CM_EVENT_DISCONNECTED);
	rdma_destroy_qp(id);
	CHECK(!rdma_destroy_id(id));
	close_round(&round);
}

/* Both listen, and the first process dials the second. */
static void listen_on_loopback(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	in_port_t port;

	meeting_place.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	CHECK(channel && !rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
	CHECK(!rdma_bind_addr(listener, (struct sockaddr *)&meeting_place) &&
	      !rdma_listen(listener, 1));
	port = rdma_get_src_port(listener);
	pair_swap(&port, &meeting_place.sin_port, sizeof(port));
}

static void work_until(double end)
{
	bool more, other_has_more;

	do {
		round_by_hand();
		for (int i = 0; i < PAIRS; i++)
			round_by_cm();
		more = pair_seconds() < end;
		pair_swap(&more, &other_has_more, sizeof(more));
	} while (more && other_has_more);
}

static bool is_flat(const struct footprint *now, const struct footprint *base)
{
	return now->descriptors <= base->descriptors &&
	       (!judges_memory || (now->mappings <= base->mappings + SLACK_MAPPINGS &&
				   now->resident_bytes <= base->resident_bytes + SLACK_BYTES));
}

/* Connections close in the background, so growth counts only if it lasts. */
static struct footprint settle(const struct footprint *base)
{
	struct footprint now;
	int steps = 0;

	do {
		usleep(SETTLE_STEP_US);
		now = pair_footprint();
	} while (base && !is_flat(&now, base) && steps++ < SETTLE_STEPS);
	return now;
}

static void print_row(double seconds, const struct footprint *own)
{
	struct footprint other;

	pair_swap(own, &other, sizeof(other));
	if (!pair_leads)
		return;
	printf("%7.0f %11ld %7ld %7ld %5ld %5ld %5ld %5ld\n", seconds, connections,
	       own->resident_bytes / 1024, other.resident_bytes / 1024, own->mappings, other.mappings,
	       own->descriptors, other.descriptors);
	fflush(stdout);
}

static void soak(double seconds)
{
	/* By work and not by time, since a busy host would leave each thread's cache of buffers
	 * unfilled. */
	for (int i = 0; i < WARM_ROUNDS; i++)
		work_until(0);
	connections = 0;

	double start = pair_seconds();
	struct footprint base = {0};

	if (pair_leads)
		printf("%7s %11s %15s %11s %11s\n", "seconds", "connections", "resident KiB",
		       "mappings", "descriptors");
	for (int checkpoint = 1; checkpoint <= CHECKPOINTS; checkpoint++) {
		bool warm = checkpoint > WARM_CHECKPOINTS;
		struct footprint now;

		work_until(start + seconds * checkpoint / CHECKPOINTS);
		now = settle(warm ? &base : NULL);
		print_row(pair_seconds() - start, &now);
		if (!warm)
			base = now;
		CHECK(is_flat(&now, &base));
	}
}

int main(int argc, char **argv)
{
	long seconds = argc == 2 ? pair_parse(argv[1], 1, 1000000) : -1;
	struct rdma_event_channel *channel;

	if (seconds < 0) {
		fputs("usage: soak SECONDS (from 1 to 1000000)\n", stderr);
		return 2;
	}
	pair_start();
	memset(&memory, 1, sizeof(memory));
	for (size_t i = 0; i < MOST_BYTES; i++)
		memory.source[i] = (uint8_t)next_random();
	device = pair_open_device();
	cm_devices = rdma_get_devices(NULL);
	CHECK(cm_devices && cm_devices[0]);
	listen_on_loopback();
	soak((double)seconds);
	channel = listener->channel;
	CHECK(!rdma_destroy_id(listener) && !ibv_close_device(device));
	rdma_destroy_event_channel(channel);
	rdma_free_devices(cm_devices);
	return pair_finish();
}
