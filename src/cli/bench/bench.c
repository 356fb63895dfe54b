/* `roi bench`: its options, and the table of results. */
#include "cli/bench/bench.h"
#include "cli/common/command.h"
#include "cli/common/output.h"
#include "cli/common/values.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { SMALL = 8, LARGE = 1 << 20, MAX_TESTS = 9, DEFAULT_MS = 500 };

static const char *const kind_names[] = {[BENCH_LATENCY] = "latency", [BENCH_BANDWIDTH] = "bandwidth"};
static const char *const operation_names[] = {
	[ROI_OP_SEND] = "send", [ROI_OP_WRITE] = "write", [ROI_OP_READ] = "read"};

static struct {
	const char *host, *port, *listen, *size, *time_ms, *operation, *test, *json;
} given;

struct plan {
	struct bench_test tests[MAX_TESTS];
	size_t count;
};

static void plan_tests(struct plan *plan, enum bench_kind kind, uint32_t size, uint32_t milliseconds)
{
	for (roi_opcode opcode = ROI_OP_SEND; opcode <= ROI_OP_READ; opcode++)
		if ((!given.test || !strcmp(given.test, kind_names[kind])) &&
		    (!given.operation || !strcmp(given.operation, operation_names[opcode])))
			plan->tests[plan->count++] =
				(struct bench_test){kind, opcode, size, milliseconds};
}

static bool make_plan(struct plan *plan)
{
	uint32_t size = 0, milliseconds = DEFAULT_MS;

	if ((given.time_ms &&
	     !read_number("--time-ms", given.time_ms, 1, BENCH_MAX_MS, &milliseconds)) ||
	    (given.size && !read_size("--size", given.size, BENCH_MAX_SIZE, &size)))
		return false;
	plan_tests(plan, BENCH_LATENCY, size ? size : SMALL, milliseconds);
	plan_tests(plan, BENCH_BANDWIDTH, size ? size : SMALL, milliseconds);
	if (!size)
		plan_tests(plan, BENCH_BANDWIDTH, LARGE, milliseconds);
	if (!plan->count)
		complain(EXIT_USAGE,
			 "--test must be latency or bandwidth, and --operation send, write or read");
	return plan->count;
}

static json_t *figure_json(bool was_measured, double figure)
{
	return was_measured ? json_real(figure) : json_null();
}

static json_t *result_json(const struct bench_test *test, const struct bench_result *result)
{
	double rate = (double)result->messages / result->seconds;
	bool is_latency = test->kind == BENCH_LATENCY;

	return json_pack("{ss ss sI so sI sf so so so so so}", "test", kind_names[test->kind],
			 "operation", operation_names[test->opcode], "size", (json_int_t)test->size,
			 "link", json_text(result->link), "messages", (json_int_t)result->messages,
			 "seconds", result->seconds, "min_us", figure_json(is_latency, result->min_us),
			 "median_us", figure_json(is_latency, result->median_us), "p99_us",
			 figure_json(is_latency, result->p99_us), "messages_per_second",
			 figure_json(!is_latency, rate), "bytes_per_second",
			 figure_json(!is_latency, rate * test->size));
}

static void print_result(const struct bench_test *test, const struct bench_result *result, bool first)
{
	double rate = (double)result->messages / result->seconds;

	if (first)
		puts("TEST       OPERATION     BYTES  LINK  RESULT");
	printf("%-10s %-9s %9u  %-5s ", kind_names[test->kind], operation_names[test->opcode],
	       test->size, result->link);
	if (test->kind == BENCH_LATENCY)
		printf("%.2f us %s (min %.2f, 99%% %.2f)\n", result->median_us,
		       test->opcode == ROI_OP_READ ? "there and back" : "one way", result->min_us,
		       result->p99_us);
	else
		printf("%.3f GB/s, %.4f M messages/s\n", rate * test->size / 1e9, rate / 1e6);
	fflush(stdout);
}

static bool run_test(roi_device *device, const char *host, uint16_t port, const struct plan *plan,
		     size_t index, struct bench_result *result)
{
	const struct bench_test *test = &plan->tests[index];
	bool on_terminal = isatty(STDERR_FILENO);
	struct bench_end end;

	if (on_terminal)
		fprintf(stderr, "[%zu/%zu] %s %s, %u bytes...", index + 1, plan->count,
			operation_names[test->opcode], kind_names[test->kind], test->size);

	bool done = bench_open(&end, device, test) && bench_measure(&end, device, host, port, result);
	bench_close(&end);
	if (on_terminal)
		fputs("\r\033[K", stderr);
	if (!done)
		complain(EXIT_FAILURE, "%s %s: %s", operation_names[test->opcode],
			 kind_names[test->kind], end.problem);
	return done;
}

static int measure(roi_device *device, const char *host, uint16_t port, const struct plan *plan)
{
	struct bench_result results[MAX_TESTS];

	for (size_t i = 0; i < plan->count; i++) {
		if (!run_test(device, host, port, plan, i, &results[i]))
			return EXIT_FAILURE;
		if (!given.json)
			print_result(&plan->tests[i], &results[i], i == 0);
	}
	if (!given.json)
		return EXIT_SUCCESS;

	json_t *rows = json_array();
	for (size_t i = 0; i < plan->count; i++)
		json_array_append_new(rows, result_json(&plan->tests[i], &results[i]));
	return print_json(rows);
}

static int check_role(void)
{
	if (given.host && given.listen)
		return complain(EXIT_USAGE, "--listen is for the server, which takes no host");
	if (!given.host && (given.size || given.time_ms || given.operation || given.test || given.json))
		return complain(EXIT_USAGE, "measuring needs a host, where `roi bench` is serving");
	return EXIT_SUCCESS;
}

static int bench(char **operands)
{
	struct host_port server = {.port = BENCH_DEFAULT_PORT};
	struct plan plan = {0};
	roi_client *client;
	roi_device *device;
	int status;

	(void)operands;
	if (check_role() || !make_plan(&plan) ||
	    !read_host_port(given.host ? given.host : given.listen, given.port, given.host != NULL,
			    &server))
		return EXIT_USAGE;
	if (roi_attach(&ROI_CLIENT(.name = "roi bench"), &client))
		return complain(EXIT_FAILURE, "%s", roi_last_error());
	if (roi_device_open(client, NULL, &device)) {
		status = complain(EXIT_FAILURE, "%s", roi_last_error());
	} else {
		status = given.host ? measure(device, server.host, server.port, &plan)
				    : bench_serve(client, device, given.listen ? server.host : NULL,
						  server.port);
		roi_device_close(device);
	}
	roi_detach(client);
	return status;
}

const struct command bench_command = {
	.name = "bench",
	.synopsis = "[OPTIONS] [SETTINGS] [HOST[:PORT]]",
	.summary = "Measure latency and bandwidth between two hosts",
	.description =
		"With no HOST it serves, one test at a time, to anyone who can reach its port. Given "
		"a HOST that is serving, it measures Send, Write and Read on the native interface, "
		"and checks the data that each test leaves. Both ends poll during a test.",
	.examples = "  roi bench                 # on one host\n"
		    "  roi bench server.example  # on the other\n"
		    "  roi bench --test bandwidth --operation write --size 64K server.example\n",
	.flags =
		(const struct flag[]){
			{"port", "N", "The server's port. The default is 7480.", &given.port},
			{"listen", "ADDR", "Serve on this address alone: HOST or HOST:PORT.",
			 &given.listen},
			{"test", "latency|bandwidth", "Run only these tests.", &given.test},
			{"operation", "send|write|read", "Measure only this operation.",
			 &given.operation},
			{"size", "BYTES",
			 "The size of a message, as in 512, 64K or 1M. The defaults are 8 and, for "
			 "bandwidth, 1M.",
			 &given.size},
			{"time-ms", "N", "How long each test runs. The default is 500.",
			 &given.time_ms},
			{"json", NULL, "Print an array with an object for each test.", &given.json},
			{0},
		},
	.subject = &given.host,
	.run = bench,
};
