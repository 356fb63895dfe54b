/* One cell of the grid: a verbs program that moves messages, in a chosen way, for a given time.
 *
 *   traffic [NAME=VALUE]...            the server
 *   traffic [NAME=VALUE]... ADDRESS    the client
 *
 * `choices` has the names. Each client process prints its messages a second, and then the median and
 * the 99th percentile of its first thread's round trips, in microseconds. A message that takes a
 * receive is answered by its like, and any other has made its round trip when it completes. */
#include "pair.h"

#include <err.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>

enum { SEND, WRITE_IMM, DATAGRAM, WRITE, READ, FETCH_ADD, COMPARE_SWAP };
enum { POLLING, BLOCKING, IN_POLL, IN_EPOLL };
enum {
	WINDOW = 128, /* requests in flight for each thread, unless its queue pairs need more */
	WINDOW_BYTES = 16 << 20,
	RECEIVES_PER_REQUEST = 4,
	BATCH = 16,
	MOST_THREADS = 64,
	MOST_TRIPS = 1 << 21,
	BESIDE = -1,
};

static const enum ibv_wr_opcode opcodes[] = {
	[SEND] = IBV_WR_SEND,
	[WRITE_IMM] = IBV_WR_RDMA_WRITE_WITH_IMM,
	[DATAGRAM] = IBV_WR_SEND,
	[WRITE] = IBV_WR_RDMA_WRITE,
	[READ] = IBV_WR_RDMA_READ,
	[FETCH_ADD] = IBV_WR_ATOMIC_FETCH_AND_ADD,
	[COMPARE_SWAP] = IBV_WR_ATOMIC_CMP_AND_SWP,
};

static long operation, streams, waiting, is_busy, builds, beside;
static long size = 8, pairs = 1, threads = 1, processes = 1, ms = 300;

static const struct choice {
	const char *name;
	long *value;
	long most;
	const char *words[8];
} choices[] = {
	{"op", &operation,
	 .words = {"send", "write-imm", "datagram", "write", "read", "fetch-add", "compare-swap"}},
	{"flow", &streams, .words = {"round-trip", "stream"}},
	{"wait", &waiting, .words = {"polling", "blocking", "poll", "epoll"}},
	{"target", &is_busy, .words = {"passive", "busy"}}, /* of requests that take no receive */
	{"post", &builds, .words = {"ibv_post_send", "ibv_wr"}},
	{"size", &size, .most = 1 << 30},
	{"pairs", &pairs, .most = 1 << 14}, /* for each thread */
	{"threads", &threads, .most = MOST_THREADS},
	{"processes", &processes, .most = 64},
	{"beside", &beside, .most = 1 << 30}, /* Writes this long stream on one more queue pair */
	{"ms", &ms, .most = 600000},
};

struct region {
	uint64_t address, key;
};

/* A thread, with all that it uses. The first part of its memory is sent, and the second received. */
static struct worker {
	_Alignas(128) pthread_t thread;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq, *send_cq;
	struct ibv_qp **qps;
	struct pair_destination *destinations;
	struct ibv_mr *mr;
	struct region remote;
	int poller;
	bool is_drained;
	long unreaped;
	_Atomic long messages;
	double seconds, *trips;
} workers[MOST_THREADS];

static struct ibv_pd *pd;
static long window, part;
static pthread_barrier_t *starting_line;
static atomic_bool is_over;

static bool takes_receives(void)
{
	return operation <= DATAGRAM;
}

static void build(struct ibv_qp_ex *qp, const struct ibv_send_wr *request)
{
	ibv_wr_start(qp);
	qp->wr_id = request->wr_id;
	qp->wr_flags = request->send_flags;
	if (request->opcode == IBV_WR_SEND)
		ibv_wr_send(qp);
	else
		ibv_wr_rdma_write(qp, request->wr.rdma.rkey, request->wr.rdma.remote_addr);
	ibv_wr_set_sge_list(qp, 1, request->sg_list);
	CHECK(!ibv_wr_complete(qp));
}

static void post(struct worker *worker, long pair, bool signaled)
{
	long kind = pair == BESIDE ? WRITE : operation;
	struct ibv_qp *qp = worker->qps[pair == BESIDE ? pairs : pair];
	struct ibv_sge piece = {(uintptr_t)worker->mr->addr, (uint32_t)(pair == BESIDE ? beside : size),
				worker->mr->lkey};
	struct ibv_send_wr *bad, request = {.wr_id = (uint64_t)pair,
					    .sg_list = &piece,
					    .num_sge = 1,
					    .opcode = opcodes[kind],
					    .send_flags = signaled ? IBV_SEND_SIGNALED : 0};

	if (kind == DATAGRAM) {
		request.wr.ud.ah = worker->destinations[pair].ah;
		request.wr.ud.remote_qpn = worker->destinations[pair].number;
		request.wr.ud.remote_qkey = PAIR_QKEY;
	} else if (kind >= FETCH_ADD) {
		request.wr.atomic.remote_addr = worker->remote.address;
		request.wr.atomic.rkey = (uint32_t)worker->remote.key;
		request.wr.atomic.compare_add = 1;
	} else {
		request.wr.rdma.remote_addr = worker->remote.address;
		request.wr.rdma.rkey = (uint32_t)worker->remote.key;
	}
	if (builds)
		build(ibv_qp_to_qp_ex(qp), &request);
	else
		CHECK(!ibv_post_send(qp, &request, &bad) || is_over);
}

static void post_receive(struct worker *worker, long pair)
{
	struct ibv_sge piece = {(uintptr_t)worker->mr->addr + (size_t)part,
				(uint32_t)((size_t)size + sizeof(struct ibv_grh)), worker->mr->lkey};
	struct ibv_recv_wr *bad, request = {(uint64_t)pair, .sg_list = &piece, .num_sge = 1};

	CHECK(!ibv_post_recv(worker->qps[pair], &request, &bad) || is_over);
}

static int reap(struct ibv_cq *cq, struct ibv_wc *completions)
{
	int count = ibv_poll_cq(cq, BATCH, completions);

	CHECK(count >= 0);
	for (int i = 0; i < count; i++)
		if (completions[i].status && !is_over)
			pair_fail(__FILE__, __LINE__, ibv_wc_status_str(completions[i].status));
	return count;
}

/* Gives up to BATCH completions, and may give none. */
static int take(struct worker *worker, struct ibv_wc *completions)
{
	if (waiting != POLLING && worker->is_drained) {
		if (waiting == IN_POLL)
			poll(&(struct pollfd){worker->channel->fd, POLLIN, 0}, 1, -1);
		if (waiting == IN_EPOLL)
			epoll_wait(worker->poller, &(struct epoll_event){0}, 1, -1);
		pair_take_event(worker->channel);
	}

	int count = reap(worker->cq, completions);

	worker->is_drained = count < BATCH;
	return count;
}

static void post_one(struct worker *worker, long pair)
{
	struct ibv_wc completions[BATCH];

	post(worker, pair, true);
	if (worker->send_cq != worker->cq && ++worker->unreaped >= BATCH / 2)
		worker->unreaped -= reap(worker->send_cq, completions);
}

static void count_messages(struct worker *worker, long more)
{
	long before = atomic_load_explicit(&worker->messages, memory_order_relaxed);

	atomic_store_explicit(&worker->messages, before + more, memory_order_relaxed);
}

static void *serve(void *argument)
{
	struct worker *worker = argument;
	struct ibv_wc completions[BATCH];

	while (!is_over)
		for (int i = 0, count = take(worker, completions); i < count; i++) {
			if (!(completions[i].opcode & IBV_WC_RECV))
				continue;
			post_receive(worker, (long)completions[i].wr_id);
			count_messages(worker, 1);
			if (!streams)
				post_one(worker, (long)completions[i].wr_id);
		}
	return NULL;
}

/* The queue pairs take turns. The trips last as long as the stream beside them. */
static void make_trips(struct worker *worker, double deadline)
{
	struct ibv_wc completions[BATCH];
	bool is_accompanied = beside;
	double start = pair_seconds();

	if (beside)
		post(worker, BESIDE, true);
	for (long trip = 0; trip < MOST_TRIPS && (!trip || is_accompanied || start < deadline);
	     trip++) {
		post_one(worker, trip % pairs);
		for (bool is_back = false; !is_back;)
			for (int i = 0, count = take(worker, completions); i < count; i++)
				if ((long)completions[i].wr_id != BESIDE)
					is_back |= !takes_receives() ||
						   completions[i].opcode & IBV_WC_RECV;
				else if ((is_accompanied = pair_seconds() < deadline))
					post(worker, BESIDE, true);
		if (takes_receives())
			post_receive(worker, trip % pairs);

		double end = pair_seconds();

		worker->trips[trip] = (end - start) * 1e6;
		start = end;
		count_messages(worker, 1);
	}
}

/* Each queue pair has two bursts in flight, and only the last request of a burst is signaled. */
static void stream(struct worker *worker, double deadline)
{
	struct ibv_wc completions[BATCH];
	long burst = window / 2, flying = 2 * pairs;

	for (long i = 0; i < flying * burst; i++)
		post(worker, i / burst % pairs, (i + 1) % burst == 0);
	while (flying) {
		int count = take(worker, completions);
		bool goes_on = count && pair_seconds() < deadline;

		for (long i = 0; goes_on && i < count * burst; i++)
			post(worker, (long)completions[i / burst].wr_id, (i + 1) % burst == 0);
		flying -= goes_on ? 0 : count;
		count_messages(worker, count * burst);
	}
}

/* A first pass, which is not counted, waits for the connections and touches the memory. */
static void *drive(void *argument)
{
	struct worker *worker = argument;
	void (*pass)(struct worker * worker, double deadline) = streams ? stream : make_trips;

	if (!streams || operation != DATAGRAM)
		pass(worker, 0);
	worker->messages = 0;
	pthread_barrier_wait(starting_line);

	double start = pair_seconds();

	pass(worker, start + (double)ms / 1e3);
	worker->seconds = pair_seconds() - start;
	return NULL;
}

static struct ibv_qp *create_qp(struct worker *worker)
{
	struct ibv_qp_init_attr_ex attributes = {
		.send_cq = worker->send_cq,
		.recv_cq = worker->cq,
		.cap = {(uint32_t)window, (uint32_t)window * RECEIVES_PER_REQUEST, 1, 1, 0},
		.qp_type = operation == DATAGRAM ? IBV_QPT_UD : IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | (builds ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.pd = pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE,
	};
	struct ibv_qp *qp = ibv_create_qp_ex(pd->context, &attributes);

	CHECK(qp);
	return qp;
}

/* A program that sleeps until it has an answer does not want waking for its own Sends. */
static void create_queues(struct worker *worker)
{
	int entries = (int)((pairs + 1) * window * (RECEIVES_PER_REQUEST + 1));

	if (waiting != POLLING)
		CHECK(worker->channel = ibv_create_comp_channel(pd->context));
	worker->send_cq = worker->cq = ibv_create_cq(pd->context, entries, NULL, worker->channel, 0);
	if (waiting != POLLING && !streams && takes_receives())
		worker->send_cq = ibv_create_cq(pd->context, entries, NULL, NULL, 0);
	CHECK(worker->cq && worker->send_cq);
	CHECK(waiting == POLLING || !ibv_req_notify_cq(worker->cq, 0));
	if (waiting == IN_EPOLL)
		CHECK(!epoll_ctl(worker->poller = epoll_create1(0), EPOLL_CTL_ADD, worker->channel->fd,
				 &(struct epoll_event){.events = EPOLLIN}));
}

static void *map(size_t length, int flags)
{
	void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

/* Pages that were never written would all be the kernel's one page of zeros. */
static void share_memory(struct worker *worker)
{
	size_t length = (size_t)(beside > 2 * part ? beside : 2 * part);
	char *memory = memset(map(length, MAP_PRIVATE | MAP_POPULATE), 1, length);

	CHECK(worker->mr = ibv_reg_mr(pd, memory, length, PAIR_ACCESS));
	pair_swap(&(struct region){(uintptr_t)memory + (size_t)(beside ? 0 : part), worker->mr->rkey},
		  &worker->remote, sizeof(worker->remote));
	worker->trips = map(MOST_TRIPS * sizeof(double), MAP_PRIVATE);
}

static void prepare(struct worker *worker)
{
	long count = pairs + !!beside;

	create_queues(worker);
	share_memory(worker);
	CHECK(worker->qps = calloc((size_t)count, sizeof(struct ibv_qp *)));
	CHECK(worker->destinations = calloc((size_t)count, sizeof(*worker->destinations)));
	for (long pair = 0; pair < count; pair++) {
		worker->qps[pair] = create_qp(worker);
		worker->destinations[pair] = pair_link(worker->qps[pair]);
	}
	for (long i = 0; takes_receives() && i < pairs * window * RECEIVES_PER_REQUEST; i++)
		post_receive(worker, i % pairs);
}

/* Of a stream of datagrams, only those that arrived count. */
static void report(long arrived)
{
	long messages = 0, trips = streams ? 0 : workers->messages;
	double seconds = 0;

	for (struct worker *worker = workers; worker < workers + threads; worker++) {
		messages += worker->messages;
		seconds = worker->seconds > seconds ? worker->seconds : seconds;
	}
	pair_sort(workers->trips, (size_t)trips);
	printf("figures %.3f %.3f %.3f\n",
	       (double)(streams && operation == DATAGRAM ? arrived : messages) / seconds,
	       workers->trips[trips / 2], workers->trips[trips * 99 / 100]);
}

static void run(void)
{
	bool has_threads = pair_leads || takes_receives() || is_busy || beside;
	long arrived = 0;

	CHECK(pd = ibv_alloc_pd(pair_open_device()));
	for (long i = 0; i < threads; i++)
		prepare(&workers[i]);
	for (long i = 0; i < threads && has_threads && !pair_leads; i++)
		CHECK(!pthread_create(&workers[i].thread, NULL, serve, &workers[i]));
	pair_meet();
	for (long i = 0; i < threads && pair_leads; i++)
		CHECK(!pthread_create(&workers[i].thread, NULL, drive, &workers[i]));
	for (long i = 0; i < threads && pair_leads; i++)
		CHECK(!pthread_join(workers[i].thread, NULL));
	pair_meet();
	is_over = true;
	for (long i = 0; i < threads; i++)
		arrived += workers[i].messages;
	pair_swap(&arrived, &arrived, sizeof(arrived));
	if (pair_leads)
		report(arrived);
}

static bool choose(const struct choice *choice, const char *word)
{
	size_t length = strlen(choice->name);

	if (strncmp(word, choice->name, length) != 0 || word[length] != '=')
		return false;
	*choice->value = pair_parse(word + length + 1, 1, choice->most);
	for (long i = 0; choice->words[i]; i++)
		if (!strcmp(choice->words[i], word + length + 1))
			*choice->value = i;
	return *choice->value >= 0;
}

/* Returns the address, if there is one. */
static const char *parse(char **words)
{
	for (; *words && strchr(*words, '='); words++) {
		bool is_known = false;

		for (size_t i = 0; i < sizeof(choices) / sizeof(*choices); i++)
			is_known |= choose(&choices[i], *words);
		if (!is_known)
			errx(2, "%s is not among the choices in traffic.c", *words);
	}
	if ((builds && operation != SEND && operation != WRITE) ||
	    (beside && (streams || waiting != POLLING)))
		errx(2, "post=ibv_wr is for send and write, and beside is for round trips that poll");
	return *words;
}

int main(int count, char **words)
{
	const char *address = parse(words + (count > 0));
	pthread_barrierattr_t shared;

	part = (size + (long)sizeof(struct ibv_grh)) / 4096 * 4096 + 4096;
	window = WINDOW_BYTES / size < WINDOW ? WINDOW_BYTES / size : WINDOW;
	window = !streams ? 2L * BATCH : window < 2 * pairs ? 2 : window / pairs / 2 * 2;
	starting_line = map(sizeof(*starting_line), MAP_SHARED);
	pthread_barrierattr_init(&shared);
	pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
	CHECK(!pthread_barrier_init(starting_line, &shared, (unsigned)(threads * processes)));
	pair_start_apart(address, processes);
	run();
	return pair_finish();
}
