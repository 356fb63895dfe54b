#include "cli/bench.h"
#include "cli/command.h"
#include "cli/output.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { SMALL = 8, LARGE = 1 << 20, MAX_TESTS = 9 };

static const char *const kind_names[] = {[BENCH_LATENCY] = "latency", [BENCH_BANDWIDTH] = "bandwidth"};
static const char *const operation_names[] = {
	[ROI_OP_SEND] = "send", [ROI_OP_WRITE] = "write", [ROI_OP_READ] = "read"};

static struct {
	const char *port, *listen, *size, *time_ms, *operation, *test, *json;
} given = {.port = BENCH_DEFAULT_PORT, .time_ms = "500"};

struct plan {
	struct bench_test tests[MAX_TESTS];
	size_t count;
};

static bool read_number(const char *option, const char *text, uint32_t min, uint32_t max,
			uint32_t *number)
{
	char *end;
	unsigned long long value = strtoull(text, &end, 10);

	*number = (uint32_t)value;
	if (*text >= '0' && *text <= '9' && !*end && value >= min && value <= max)
		return true;
	complain(EXIT_USAGE, "--%s must be a whole number from %u to %u, not \"%s\"", option, min, max,
		 text);
	return false;
}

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
	uint32_t size = 0, milliseconds;

	if (!read_number("time-ms", given.time_ms, 1, BENCH_MAX_MS, &milliseconds) ||
	    (given.size && !read_number("size", given.size, 1, BENCH_MAX_SIZE, &size)))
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

static json_t *result_json(const struct bench_test *test, const struct bench_result *result)
{
	double rate = (double)result->messages / result->seconds;
	json_t *row = json_pack("{ss ss sI so sI sf}", "test", kind_names[test->kind], "operation",
				operation_names[test->opcode], "size", (json_int_t)test->size, "link",
				json_text(result->link), "messages", (json_int_t)result->messages,
				"seconds", result->seconds);

	if (test->kind == BENCH_LATENCY)
		json_object_update_new(row,
				       json_pack("{sf sf sf}", "min_us", result->min_us, "median_us",
						 result->median_us, "p99_us", result->p99_us));
	else
		json_object_update_new(row, json_pack("{sf sf}", "messages_per_second", rate,
						      "bytes_per_second", rate * test->size));
	return row;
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

static int check_operands(char **operands)
{
	if (operands[0] && operands[1])
		return complain(EXIT_USAGE, "roi bench takes one host, after any options");
	if (operands[0] && given.listen)
		return complain(EXIT_USAGE, "--listen is for the server, which takes no host");
	if (!operands[0] && (given.size || given.operation || given.test || given.json))
		return complain(EXIT_USAGE, "measuring needs a host, where `roi bench` is serving");
	return EXIT_SUCCESS;
}

static int bench(char **operands)
{
	const char *host = operands[0];
	struct plan plan = {0};
	roi_client *client;
	roi_device *device;
	uint32_t port;
	int status;

	if (check_operands(operands) ||
	    !read_number("port", given.port, host != NULL, UINT16_MAX, &port) || !make_plan(&plan))
		return EXIT_USAGE;
	if (roi_attach(&ROI_CLIENT(.name = "roi bench"), &client))
		return complain(EXIT_FAILURE, "%s", roi_last_error());
	if (roi_device_open(client, NULL, &device)) {
		status = complain(EXIT_FAILURE, "%s", roi_last_error());
	} else {
		status = host ? measure(device, host, (uint16_t)port, &plan)
			      : bench_serve(client, device, given.listen, (uint16_t)port);
		roi_device_close(device);
	}
	roi_detach(client);
	return status;
}

const struct command bench_command = {
	.name = "bench",
	.synopsis = "[OPTIONS] [SETTINGS] [HOST]",
	.summary = "Measure latency and bandwidth between two hosts",
	.description =
		"With no HOST it serves, one test at a time, to anyone who can reach its port. Given "
		"a HOST that is serving, it measures Send, Write and Read on the native interface, "
		"and checks the data that each test leaves. Both ends poll during a test.",
	.examples = "  roi bench                 # on one host\n"
		    "  roi bench server.example  # on the other\n"
		    "  roi bench --test bandwidth --operation write --size 65536 server.example\n",
	.flags =
		(const struct flag[]){
			{"port", "N", "The server's port. The default is " BENCH_DEFAULT_PORT ".",
			 &given.port},
			{"listen", "ADDRESS", "Serve on this address alone.", &given.listen},
			{"test", "latency|bandwidth", "Run only these tests.", &given.test},
			{"operation", "send|write|read", "Measure only this operation.",
			 &given.operation},
			{"size", "BYTES",
			 "The size of a message. The defaults are 8 and, for bandwidth, 1048576.",
			 &given.size},
			{"time-ms", "N", "How long each test runs. The default is 500.",
			 &given.time_ms},
			{"json", NULL, "Print an array with an object for each test.", &given.json},
			{0},
		},
	.takes_operands = true,
	.run = bench,
};
