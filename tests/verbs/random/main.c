/* Several threads drive many connections with random requests, state changes and teardown, against the
 * model in model.h, and meanwhile harm the lanes that those share. The seed fixes each thread's dice;
 * the timing between threads is free.
 * With no SEED it runs several, each for a short while.
 *
 *     verbs-random [SEED [SECONDS]] */
#include "harm.h"
#include "model.h"

#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>

#define WORKERS 3
#define CONNECTIONS 8
#define SEEDS 4
/* So that a slow or busy machine still tests something. */
#define FEWEST_STEPS 300
#define CQ_ENTRIES (2 * CONNECTIONS * DEPTH)

/* The first sides of a worker's connections share one completion queue, and the second sides another.
 */
struct worker {
	pthread_t thread;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cqs[2];
	struct side *connections[CONNECTIONS];
};

static const enum ibv_qp_type types[CONNECTIONS] = {IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_RC,
						    IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UC, IBV_QPT_UD};

static struct worker workers[WORKERS];
static uint64_t seed = 1, seeds = SEEDS, ms_per_seed = 350, deadline;
static atomic_uint_fast64_t lives;
static atomic_int working;

static void create_qp(struct side *side)
{
	struct end *end = &side->end;
	struct ibv_qp_init_attr attr = {.send_cq = end->send_cq,
					.recv_cq = end->send_cq,
					.cap = {DEPTH, DEPTH, 3, 3, end->shape.inline_size},
					.qp_type = end->shape.type};
	end->qp = ibv_create_qp(pd, &attr);
	end->mr = ibv_reg_mr(pd, side->buffers, sizeof(*side->buffers), ALL_RIGHTS);
	check(end->qp && end->mr, "cannot create a side: %s", strerror(errno));
	end->number = end->qp->qp_num;
	end->rkey = end->mr->rkey;
}

static void destroy_side(struct side *side)
{
	check(ibv_destroy_qp(side->end.qp) == 0 && ibv_dereg_mr(side->end.mr) == 0, "cannot destroy");
}

/* Datagrams of an earlier life may still come, so each has a Q_Key of its own. */
static void connect_side(struct side *side, uint32_t qkey)
{
	side->end.peer = &side->peer->end;
	side->qkey = qkey;
	move_to(&side->end, IBV_QPS_RTR);
	move_to(&side->end, IBV_QPS_RTS);
	if (is_datagram(side))
		check(ibv_modify_qp(side->end.qp, &(struct ibv_qp_attr){.qkey = qkey}, IBV_QP_QKEY) ==
			      0,
		      "cannot set a Q_Key");
}

static void reconnect(struct side *side)
{
	struct side *both[] = {side, side->peer};
	uint32_t qkey = (uint32_t)++lives;
	uint8_t read_depth = (uint8_t)(1u << below(5));
	for (int i = 0; i < 2; i++) {
		if (below(2)) {
			destroy_side(both[i]);
			create_qp(both[i]);
		}
		move_to(&both[i]->end, IBV_QPS_RESET);
		move_to(&both[i]->end, IBV_QPS_INIT);
		both[i]->end.psn = below(1 << 24);
		both[i]->end.shape.read_depth = read_depth;
	}
	begin_life(side);
	begin_life(side->peer);
	for (int i = 0; i < 2; i++) {
		connect_side(both[i], qkey);
		/* An unreliable message may be dropped by a peer that is not ready. */
		if ((is_reliable(side) || i == 1) && below(2))
			post_random_request(both[i], true);
	}
}

static int poll_worker(struct worker *worker)
{
	struct ibv_wc completions[2 * CQ_ENTRIES];
	int total = 0;
	for (int i = 0; i < 2; i++) {
		int count = ibv_poll_cq(worker->cqs[i], COUNT(completions), completions);
		check(count >= 0, "the poll failed");
		for (int j = 0; j < count; j++)
			take_completion(&completions[j]);
		total += count;
	}
	return total;
}

/* Something must complete. It is awaited by polling or by sleeping, as the dice fall. */
static void await_any(struct worker *worker)
{
	struct ibv_cq *cq;
	void *context;
	if (below(4) == 0) {
		for (uint64_t start = now_ms(); !poll_worker(worker);)
			check(patient(start), "nothing completes");
		return;
	}
	for (;;) {
		ibv_req_notify_cq(worker->cqs[0], 0);
		ibv_req_notify_cq(worker->cqs[1], 0);
		if (poll_worker(worker))
			return;
		check(readable(worker->channel->fd, PATIENCE_MS), "no notification came");
		check(ibv_get_cq_event(worker->channel, &cq, &context) == 0,
		      "cannot take a notification");
		ibv_ack_cq_events(cq, 1);
	}
}

static bool is_idle(const struct side *side)
{
	return side->completed == side->posted;
}

static void finish_requests(struct worker *worker, struct side *side)
{
	if (!is_idle(side) && !side->requests[(side->posted - 1) % DEPTH].signalled &&
	    !side->peer->may_fail)
		post_random_request(side, true);
	for (struct side *peer = side->peer; !is_idle(side); await_any(worker))
		for (int i = 0; i < DEPTH && peer->receives_posted < peer->messages_sent; i++)
			post_one_receive(peer);
}

static void await_messages(struct worker *worker, struct side *sink)
{
	while (sink->messages_received != sink->messages_sent)
		await_any(worker);
}

static void settle(struct worker *worker, struct side *side)
{
	finish_requests(worker, side);
	/* Its completions say nothing of the target, so only a message behind them does. */
	if (!is_reliable(side)) {
		await_messages(worker, side->peer);
		post_marker(side);
		finish_requests(worker, side);
		await_messages(worker, side->peer);
	}
	check_target(side->peer, true);
	await_messages(worker, side->peer);
}

static void drain_and_resume(struct worker *worker, struct side *side)
{
	move_to(&side->end, IBV_QPS_SQD);
	post_random_request(side, true);
	poll_worker(worker);
	/* InfiniBand allows the way back only once the queue has drained. */
	struct ibv_qp_attr attr = {.sq_draining = 1};
	struct ibv_qp_init_attr init;
	for (uint64_t start = now_ms(); attr.sq_draining; poll_worker(worker)) {
		post_one_receive(side->peer);
		check(ibv_query_qp(side->end.qp, &attr, IBV_QP_STATE, &init) == 0 && patient(start),
		      "the send queue does not drain");
	}
	move_to(&side->end, IBV_QPS_RTS);
}

/* Every request and receive must then complete, and every acknowledged message must have come. */
static void flush_both(struct worker *worker, struct side *side)
{
	struct side *both[] = {side, side->peer};
	side->may_fail = side->peer->may_fail = true;
	for (int i = 0; i < 2; i++) {
		move_to(&both[i]->end, IBV_QPS_ERR);
		post_random_request(both[i], true);
		while (!is_idle(both[i]) || both[i]->receives_completed != both[i]->receives_posted)
			await_any(worker);
	}
	for (int i = 0; i < 2; i++)
		check(both[i]->messages_received >= both[i]->messages_acknowledged,
		      "a message was acknowledged and never came");
}

static void use_a_bad_key(struct worker *worker, struct side *side)
{
	if (side->posted - side->completed == DEPTH)
		return;
	/* It is dropped, and the connection goes on. */
	if (!is_reliable(side)) {
		post_doomed_request(side);
		settle(worker, side);
		return;
	}
	side->peer->may_fail = true;
	post_doomed_request(side);
	finish_requests(worker, side);
	check_target(side->peer, true);
	flush_both(worker, side);
	reconnect(side);
}

static void step(struct worker *worker)
{
	struct side *side = worker->connections[below(CONNECTIONS)];
	uint32_t roll = below(1000);
	if (below(2))
		side = side->peer;
	if (roll < 590) {
		post_random_request(side, below(2));
	} else if (roll < 592) {
		post_folded_read(side);
	} else if (roll < 600) {
		harm_a_lane();
	} else if (roll < 780) {
		post_one_receive(side);
	} else if (roll < 950) {
		poll_worker(worker);
	} else if (roll < 988) {
		settle(worker, side);
	} else if (roll < 994) {
		drain_and_resume(worker, side);
	} else if (roll < 996) {
		use_a_bad_key(worker, side);
	} else if (roll < 998) {
		flush_both(worker, side);
		reconnect(side);
	} else {
		reconnect(side);
	}
}

static struct side *make_side(enum ibv_qp_type type, struct ibv_cq *cq)
{
	struct side *side = make_pages(sizeof(*side), PROT_READ | PROT_WRITE);
	side->buffers = make_pages(sizeof(*side->buffers), PROT_READ | PROT_WRITE);
	side->end = (struct end){.shape = {.type = type, .address = usual_address(), .inline_size = 64},
				 .send_cq = cq,
				 .memory = side->buffers->target};
	side->end.peer = &side->end;
	if (type == IBV_QPT_UD)
		side->end.ah = make_ah(route_between(usual_address(), usual_address()));
	return side;
}

static int destroy_cq(void *cq)
{
	return ibv_destroy_cq(cq);
}

static void equip(struct worker *worker)
{
	worker->channel = make_channel();
	for (int i = 0; i < 2; i++) {
		int vector = (int)below((uint32_t)device->num_comp_vectors);
		worker->cqs[i] = own(ibv_create_cq(device, CQ_ENTRIES, NULL, worker->channel, vector),
				     destroy_cq);
	}
	for (int i = 0; i < CONNECTIONS; i++) {
		struct side *side = worker->connections[i] = make_side(types[i], worker->cqs[0]);
		side->peer = make_side(types[i], worker->cqs[1]);
		side->peer->peer = side;
	}
}

static void *work(void *argument)
{
	struct worker *worker = argument;
	seed_thread(seed * 1000 + (uint64_t)(worker - workers) + 1);
	for (int i = 0; i < CONNECTIONS; i++) {
		create_qp(worker->connections[i]);
		create_qp(worker->connections[i]->peer);
		reconnect(worker->connections[i]);
	}
	for (uint64_t steps = 0; steps < FEWEST_STEPS || harm_is_due() || now_ms() < deadline; steps++)
		step(worker);
	for (int i = 0; i < CONNECTIONS; i++) {
		struct side *side = worker->connections[i];
		settle(worker, side);
		settle(worker, side->peer);
		destroy_side(side);
		destroy_side(side->peer);
	}
	working--;
	return NULL;
}

/* What another thread of a program might do meanwhile. */
static void meddle(void)
{
	struct ibv_async_event event;
	struct ibv_cq *cq = workers[below(WORKERS)].cqs[below(2)];
	check(ibv_resize_cq(cq, CQ_ENTRIES + (int)below(500)) == 0, "cannot resize a queue");
	ibv_poll_cq(cq, 0, NULL);
	struct ibv_mr *mr = ibv_reg_mr(pd, commons.pool, 1 + below(POOL_SIZE), IBV_ACCESS_REMOTE_READ);
	check(mr && ibv_dereg_mr(mr) == 0, "cannot register a region");
	if (readable(device->async_fd, 2) && ibv_get_async_event(device, &event) == 0) {
		check(event.event_type == IBV_EVENT_QP_ACCESS_ERR ||
			      event.event_type == IBV_EVENT_COMM_EST,
		      "\"%s\" came", ibv_event_type_str(event.event_type));
		ibv_ack_async_event(&event);
	}
}

static void run_seed(void)
{
	print_message("seed %" PRIu64 ", %" PRIu64 " ms\n", seed, ms_per_seed);
	alarm((unsigned)(ms_per_seed / 1000) + 100);
	deadline = now_ms() + ms_per_seed;
	working = WORKERS;
	for (int i = 0; i < WORKERS; i++)
		assert_int_equal(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
	while (working)
		meddle();
	for (int i = 0; i < WORKERS; i++)
		pthread_join(workers[i].thread, NULL);
	assert_in_range(commons.counter, commons.additions_done, commons.additions_posted);
}

TEST(device_follows_the_model)
{
	/* cmocka cannot unwind from another thread. */
	setenv("CMOCKA_TEST_ABORT", "1", 1);
	seed_thread(seed * 1000);
	for (size_t i = 0; i < POOL_SIZE; i++)
		commons.pool[i] = (uint8_t)below(256);
	commons.mr = make_mr(pd, &commons, offsetof(struct commons, mr), ALL_RIGHTS);
	fcntl(device->async_fd, F_SETFL, O_NONBLOCK);
	for (int i = 0; i < WORKERS; i++)
		equip(&workers[i]);
	for (; seeds; seeds--, seed++)
		run_seed();
	print_message("%" PRIu64 " requests checked on %" PRIu64
		      " connections, through %u resets and %u garblings of up to %u sockets\n",
		      (uint64_t)commons.requests_done, (uint64_t)lives, harm.resets, harm.garblings,
		      harm.most_sockets);
}

static bool parse(const char *text, uint64_t *number)
{
	char *end;
	*number = strtoull(text, &end, 10);
	return end != text && *end == '\0';
}

int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {CASE(device_follows_the_model)};
	uint64_t seconds = 2;
	if (argc > 3 || (argc > 1 && !parse(argv[1], &seed)) ||
	    (argc > 2 && !parse(argv[2], &seconds))) {
		fprintf(stderr, "usage: %s [SEED [SECONDS]]\n", argv[0]);
		return 2;
	}
	if (argc > 1) {
		seeds = 1;
		ms_per_seed = 1000 * seconds;
	}
	begin_program(1, argv);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
