/* What one more queue pair costs between two processes that already have some: the CPU time to make
 * it, connect it and pass a message each way, and its memory once idle. Each figure is that of the end
 * where it is larger. Nothing here spins, so waiting is not counted as work. */
#include "pair.h"

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

/* As with an adapter, the local ports run out unless the connections go to several listeners. */
enum { FIRST_PORT = 7471, LISTENERS = 8, RESOLVE_MS = 10000 };

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static struct rdma_event_channel *events;
static struct ibv_qp *qps[PAIR_BATCH];

static void use_device(struct ibv_context *context)
{
	static uint64_t word;

	CHECK(pd = ibv_alloc_pd(context));
	CHECK(mr = ibv_reg_mr(pd, &word, sizeof(word), PAIR_ACCESS));
	cq = ibv_create_cq(context, 2 * PAIR_BATCH, NULL, ibv_create_comp_channel(context), 0);
	CHECK(cq && cq->channel && !ibv_req_notify_cq(cq, 0));
}

static void connect_by_hand(void)
{
	pair_connect(pd, cq, qps, PAIR_BATCH);
}

static struct sockaddr_in listener_at(int index)
{
	return (struct sockaddr_in){.sin_family = AF_INET,
				    .sin_port = htons((uint16_t)(FIRST_PORT + index % LISTENERS)),
				    .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static struct rdma_cm_id *create_id(void)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(events, &id, NULL, RDMA_PS_TCP));
	return id;
}

static void start_cm(void)
{
	CHECK(events = rdma_create_event_channel());
	for (int i = 0; i < LISTENERS && !pair_leads; i++) {
		struct sockaddr_in address = listener_at(i);
		struct rdma_cm_id *id = create_id();

		CHECK(!rdma_bind_addr(id, (struct sockaddr *)&address) && !rdma_listen(id, PAIR_BATCH));
	}
}

static void answer(struct rdma_cm_id *id, enum rdma_cm_event_type event, int *connected)
{
	struct ibv_qp_init_attr attributes = pair_qp_attributes(cq);

	if (event == RDMA_CM_EVENT_ADDR_RESOLVED)
		CHECK(!rdma_resolve_route(id, RESOLVE_MS));
	else if (event == RDMA_CM_EVENT_ROUTE_RESOLVED)
		CHECK(!rdma_create_qp(id, pd, &attributes) && !rdma_connect(id, NULL));
	else if (event == RDMA_CM_EVENT_CONNECT_REQUEST)
		CHECK(!rdma_create_qp(id, pd, &attributes) && !rdma_accept(id, NULL));
	else if (event == RDMA_CM_EVENT_ESTABLISHED)
		qps[(*connected)++] = id->qp;
	else
		pair_fail(__FILE__, __LINE__, rdma_event_str(event));
}

static void connect_through_cm(void)
{
	for (int i = 0; i < PAIR_BATCH && pair_leads; i++) {
		struct sockaddr_in address = listener_at(i);

		CHECK(!rdma_resolve_addr(create_id(), NULL, (struct sockaddr *)&address, RESOLVE_MS));
	}
	for (int connected = 0; connected < PAIR_BATCH;) {
		struct rdma_cm_event *event;

		CHECK(!rdma_get_cm_event(events, &event));
		if (!pd && event->id->verbs)
			use_device(event->id->verbs);
		answer(event->id, event->event, &connected);
		rdma_ack_cm_event(event);
	}
}

static void greet(void)
{
	struct ibv_send_wr *bad, request = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
	struct ibv_wc completions[2 * PAIR_BATCH];

	for (int i = 0; i < PAIR_BATCH; i++)
		pair_post_receive(qps[i], mr, mr->addr, (uint32_t)mr->length);
	pair_meet();
	for (int i = 0; i < PAIR_BATCH; i++)
		CHECK(!ibv_post_send(qps[i], &request, &bad));
	for (int left = 2 * PAIR_BATCH, count; left; left -= count) {
		pair_take_event(cq->channel);
		CHECK((count = ibv_poll_cq(cq, left, completions)) >= 0);
		for (int i = 0; i < count; i++)
			if (completions[i].status)
				pair_fail(__FILE__, __LINE__, ibv_wc_status_str(completions[i].status));
	}
}

static void add_pairs(void (*connect_batch)(void), long count)
{
	for (long made = 0; made < count; made += PAIR_BATCH) {
		pair_meet();
		connect_batch();
		greet();
	}
}

static void report(const char *name, double own)
{
	double other;

	pair_swap(&own, &other, sizeof(own));
	if (pair_leads)
		printf("%s %.3f\n", name, own > other ? own : other);
}

int main(int argc, char **argv)
{
	long count = argc == 3 ? pair_parse(argv[2], PAIR_BATCH, 1000000) : -1;
	bool by_hand = count > 0 && !strcmp(argv[1], "hand");
	void (*connect_batch)(void) = by_hand ? connect_by_hand : connect_through_cm;

	if (count % PAIR_BATCH || (!by_hand && strcmp(argv[1], "cm") != 0)) {
		fprintf(stderr, "usage: setup hand|cm N   N is a multiple of %d\n", PAIR_BATCH);
		return 2;
	}
	/* Huge pages would round the memory up by megabytes. */
	prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
	pair_start();
	if (by_hand)
		use_device(pair_open_device());
	else
		start_cm();
	add_pairs(connect_batch, PAIR_BATCH);

	long bytes = pair_footprint().resident_bytes;
	clock_t start = clock();

	add_pairs(connect_batch, count);
	report("cpu_us", (double)(clock() - start) * 1e6 / CLOCKS_PER_SEC / (double)count);
	report("memory_kib", (double)(pair_footprint().resident_bytes - bytes) / 1024 / (double)count);
	return pair_finish();
}
