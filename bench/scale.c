/* What many queue pairs and many memory regions cost. Each figure is printed as "name value". */
#include "pair.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
	SOFT_LIMIT = 1024,
	BATCH = PAIR_BATCH, /* queue pairs with traffic at once */
	BULK = 64 * 1024,
	SETTLE_SECONDS = 4, /* for idle connections to give memory back */
	TRIALS = 15,
};

static const char usage[] =
	"usage: scale connect N   connect N queue pairs, and check a message each way on each\n"
	"       scale pairs N     the same, and measure memory and one busy pair's latency\n"
	"       scale regions N   time registration with a thousand regions live, and with N\n";

static struct {
	uint64_t numbers[BATCH];
	uint8_t bulk[BULK];
} memory;

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static struct ibv_qp **qps;
static long qp_count;
/* Two more processes hold one pair alone. Their trials alternate with ours, since a host may move the
 * cores between one measurement and the next. */
static bool is_control;
static int control_socket;

static void report(const char *name, double value)
{
	if (pair_leads)
		printf("%s %.3f\n", name, value);
}

static void post_send(struct ibv_qp *qp, const void *bytes, uint32_t length)
{
	struct ibv_sge piece = {(uintptr_t)bytes, length, mr->lkey};
	struct ibv_send_wr *bad,
		request = {
			.sg_list = &piece,
			.num_sge = 1,
			.opcode = IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED | (length <= PAIR_INLINE ? IBV_SEND_INLINE : 0),
		};

	CHECK(!ibv_post_send(qp, &request, &bad));
}

/* Each message names its queue pair, so one that strays is seen. */
static void greet(long first, int count)
{
	for (int i = 0; i < count; i++) {
		memory.numbers[i] = UINT64_MAX;
		pair_post_receive(qps[first + i], mr, &memory.numbers[i], sizeof(uint64_t));
	}
	pair_meet();
	for (int i = 0; i < count; i++)
		post_send(qps[first + i], &(uint64_t){(uint64_t)(first + i)}, sizeof(uint64_t));
	pair_await(cq, 2 * count);
	for (int i = 0; i < count; i++)
		CHECK(memory.numbers[i] == (uint64_t)(first + i));
}

static int batch_at(long first, long end)
{
	return end - first < BATCH ? (int)(end - first) : BATCH;
}

static void connect_up_to(long total)
{
	while (qp_count < total) {
		int count = batch_at(qp_count, total);

		pair_connect(pd, cq, qps + qp_count, count);
		greet(qp_count, count);
		qp_count += count;
	}
	pair_meet();
}

static void send_bulk_on_all(void)
{
	for (long first = 0; first < qp_count; first += BATCH) {
		int count = batch_at(first, qp_count);

		for (int i = 0; i < count && !pair_leads; i++)
			pair_post_receive(qps[first + i], mr, memory.bulk, BULK);
		pair_meet();
		for (int i = 0; i < count && pair_leads; i++)
			post_send(qps[first + i], memory.bulk, BULK);
		pair_await(cq, count);
	}
	pair_meet();
}

static double median(double *figures)
{
	pair_sort(figures, TRIALS);
	return figures[TRIALS / 2];
}

static double median_of_trials(double (*trial)(void))
{
	double figures[TRIALS];

	for (int i = 0; i < TRIALS; i++)
		figures[i] = trial();
	return median(figures);
}

/* Microseconds one way, on the first queue pair. All share its completion queue. */
static double ping_pong(void)
{
	enum { ROUNDS = 2000 };
	double start;

	pair_post_receive(qps[0], mr, memory.numbers, sizeof(uint64_t));
	pair_meet();
	start = pair_seconds();
	for (int round = 0; round < ROUNDS; round++) {
		if (pair_leads)
			post_send(qps[0], memory.bulk, sizeof(uint64_t));
		if (round + 1 < ROUNDS)
			pair_post_receive(qps[0], mr, memory.numbers, sizeof(uint64_t));
		pair_await(cq, pair_leads || round ? 2 : 1);
		if (!pair_leads)
			post_send(qps[0], memory.bulk, sizeof(uint64_t));
	}
	start = pair_seconds() - start;
	pair_await(cq, !pair_leads);
	return start * 1e6 / (2 * ROUNDS);
}

static void serve_as_control(long total)
{
	(void)total;
	connect_up_to(1);
	pair_pin(true);
	for (int i = 0; i < TRIALS; i++) {
		double figure;

		CHECK(!pair_leads || read(control_socket, &figure, sizeof(figure)) == sizeof(figure));
		figure = ping_pong();
		CHECK(!pair_leads || write(control_socket, &figure, sizeof(figure)) == sizeof(figure));
	}
}

static void compare_latency(void)
{
	double among[TRIALS], alone[TRIALS] = {0};

	pair_pin(true);
	for (int i = 0; i < TRIALS; i++) {
		among[i] = ping_pong();
		CHECK(!pair_leads ||
		      (write(control_socket, among, sizeof(double)) == sizeof(double) &&
		       read(control_socket, alone + i, sizeof(double)) == sizeof(double)));
	}
	pair_pin(false);
	report("latency_alone_us", median(alone));
	report("latency_among_idle_us", median(among));
}

static void start_control(void)
{
	int sockets[2];

	CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));

	pid_t control = fork();

	CHECK(control >= 0);
	is_control = !control;
	control_socket = sockets[is_control];
	close(sockets[!is_control]);
}

/* The larger of the two processes' figures. It includes the queues that the program asked for. */
static double kib_per_pair(const struct footprint *before)
{
	long own = pair_footprint().resident_bytes - before->resident_bytes, other;

	pair_swap(&own, &other, sizeof(own));
	return (double)(own > other ? own : other) / 1024 / (double)qp_count;
}

static void measure_pairs(long total)
{
	struct footprint before;

	connect_up_to(1);
	ping_pong(); /* so that what the first use costs is not counted */
	before = pair_footprint();
	connect_up_to(total);
	send_bulk_on_all();
	sleep(SETTLE_SECONDS);
	report("memory_after_bulk_kib", kib_per_pair(&before));
	compare_latency();
}

/* Every connection is used again once all exist. */
static void check_pairs(long total)
{
	connect_up_to(total);
	for (long first = 0; first < total; first += BATCH)
		greet(first, batch_at(first, total));
}

static void lower_descriptor_limit(void)
{
	struct rlimit limit;

	CHECK(!getrlimit(RLIMIT_NOFILE, &limit));
	limit.rlim_cur = limit.rlim_max < SOFT_LIMIT ? limit.rlim_max : SOFT_LIMIT;
	CHECK(!setrlimit(RLIMIT_NOFILE, &limit));
}

static struct ibv_mr *register_memory(size_t length)
{
	struct ibv_mr *region = ibv_reg_mr(pd, &memory, length, PAIR_ACCESS);

	CHECK(region);
	return region;
}

static void run_pairs(long total, void (*work)(long total))
{
	memset(&memory, 1, sizeof(memory));
	mr = register_memory(sizeof(memory));
	cq = ibv_create_cq(pd->context, 2 * BATCH, NULL, NULL, 0);
	qps = calloc((size_t)total, sizeof(struct ibv_qp *));
	CHECK(cq && qps);
	work(total);
	if (pair_leads && !is_control)
		printf("pairs %ld\n", qp_count);
	pair_meet();
	while (qp_count)
		CHECK(!ibv_destroy_qp(qps[--qp_count]));
	CHECK(!ibv_destroy_cq(cq) && !ibv_dereg_mr(mr));
	free(qps);
}

/* Nanoseconds to register a region and deregister it. */
static double cycle_regions(void)
{
	enum { ROUNDS = 5000 };
	double start = pair_seconds();

	for (int round = 0; round < ROUNDS; round++)
		CHECK(!ibv_dereg_mr(register_memory(sizeof(uint64_t))));
	return (pair_seconds() - start) * 1e9 / ROUNDS;
}

static void measure_regions(long total)
{
	enum { FEW = 1000 };
	struct ibv_mr **regions = calloc((size_t)total + FEW, sizeof(struct ibv_mr *));
	long count = 0;

	CHECK(regions);
	while (count < FEW)
		regions[count++] = register_memory(sizeof(uint64_t));
	report("cycle_among_few_ns", median_of_trials(cycle_regions));
	while (count < total)
		regions[count++] = register_memory(sizeof(uint64_t));
	report("cycle_ns", median_of_trials(cycle_regions));
	printf("regions %ld\n", count);
	while (count)
		CHECK(!ibv_dereg_mr(regions[--count]));
	free(regions);
}

int main(int argc, char **argv)
{
	long count = argc == 3 ? pair_parse(argv[2], 20, 100000000) : -1;
	bool regions = count > 0 && !strcmp(argv[1], "regions");
	struct ibv_context *context;

	if (count < 0 || !(regions || !strcmp(argv[1], "pairs") || !strcmp(argv[1], "connect"))) {
		fprintf(stderr, "%sN is from 20 to 100000000.\n", usage);
		return 2;
	}
	lower_descriptor_limit();
	if (!strcmp(argv[1], "pairs"))
		start_control();
	if (!regions)
		pair_start();
	context = pair_open_device();
	pd = ibv_alloc_pd(context);
	CHECK(pd);
	if (regions)
		measure_regions(count);
	else if (is_control)
		run_pairs(1, serve_as_control);
	else
		run_pairs(count, strcmp(argv[1], "pairs") ? check_pairs : measure_pairs);
	CHECK(!ibv_dealloc_pd(pd) && !ibv_close_device(context));
	return regions ? 0 : pair_finish();
}
