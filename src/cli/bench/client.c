/* The end that runs each test and times it. */
#include "base/clock.h"
#include "cli/bench/bench.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	MAX_SAMPLES = 1 << 21,
	BYTES_IN_FLIGHT = 16 << 20,
	WARM_UP_SHARE = 10, /* a tenth of the time is not measured */
};

static bool connect_end(struct bench_end *end, roi_device *device, const char *host, uint16_t port)
{
	struct bench_hello hello = bench_hello(end);
	roi_connect_params params =
		ROI_STRUCT(roi_connect_params, .qp = end->qp, .private_data = &hello,
			   .private_data_length = sizeof(hello));
	struct bench_test echoed;

	if (roi_connect(device, host, port, NULL, &params, &end->connection))
		return bench_fail(end, "%s", roi_last_error());
	if (!bench_read_hello(end->connection, &echoed, &end->peer_address, &end->peer_key))
		return bench_fail(end, "the server is not this version of roi bench");
	return bench_post_receives(end);
}

static void fill_outbox(struct bench_end *end)
{
	uint64_t state = clock_now() | 1;

	for (uint32_t i = 0; i < end->test.size; i++) {
		state = state * UINT64_C(6364136223846793005) + 1;
		end->outbox[i] = (uint8_t)(state >> 56);
	}
}

static bool drain(struct bench_end *end)
{
	while (end->completed < end->signaled)
		if (!bench_poll(end))
			return false;
	return true;
}

static bool transfer(struct bench_end *end, roi_opcode opcode)
{
	return bench_post(end, opcode, opcode == ROI_OP_READ ? end->inbox : end->outbox, 1, true) &&
	       drain(end);
}

static bool check_inbox(struct bench_end *end)
{
	for (uint32_t i = 0; i < end->test.size; i++)
		if (end->inbox[i] != end->outbox[i])
			return bench_fail(end, "byte %u came back as %#x, not %#x", i, end->inbox[i],
					  end->outbox[i]);
	return true;
}

/* Each round changes the first and last bytes, so that a stale echo shows. */
static bool round_trip(struct bench_end *end, uint64_t round)
{
	uint32_t last = end->test.size - 1;

	if (end->test.opcode == ROI_OP_READ) {
		end->inbox[0] = (uint8_t)~end->outbox[0];
		if (!transfer(end, ROI_OP_READ))
			return false;
	} else {
		end->outbox[0] = end->outbox[last] = bench_marker(round);
		if (!bench_post(end, end->test.opcode, end->outbox, 1, false) ||
		    !bench_post_receives(end) || !bench_await_message(end, round))
			return false;
	}
	return (end->inbox[0] == end->outbox[0] && end->inbox[last] == end->outbox[last]) ||
	       check_inbox(end);
}

static int compare_samples(const void *a, const void *b)
{
	float first = *(const float *)a, second = *(const float *)b;

	return (first > second) - (first < second);
}

static void summarise(float *samples, size_t count, roi_opcode opcode, struct bench_result *result)
{
	/* A Read is a round trip by nature. The others are given one way. */
	double nanoseconds_per_us = opcode == ROI_OP_READ ? 1000 : 2000;

	qsort(samples, count, sizeof(*samples), compare_samples);
	result->messages = count;
	result->min_us = samples[0] / nanoseconds_per_us;
	result->median_us = samples[count / 2] / nanoseconds_per_us;
	result->p99_us = samples[count * 99 / 100] / nanoseconds_per_us;
}

static bool sample_latency(struct bench_end *end, float *samples, struct bench_result *result)
{
	uint64_t duration = end->test.milliseconds * UINT64_C(1000000), round = 0;
	size_t count = 0;

	for (uint64_t warm = clock_now() + duration / WARM_UP_SHARE; clock_now() < warm;)
		if (!round_trip(end, round++))
			return false;

	uint64_t start = clock_now(), now = start;
	do {
		uint64_t before = now;

		if (!round_trip(end, round++))
			return false;
		now = clock_now();
		samples[count++] = (float)(now - before);
	} while (count < MAX_SAMPLES && now - start < duration);
	result->seconds = (double)(now - start) / 1e9;
	summarise(samples, count, end->test.opcode, result);
	return true;
}

static bool measure_latency(struct bench_end *end, struct bench_result *result)
{
	float *samples = calloc(MAX_SAMPLES, sizeof(*samples));
	bool done = samples ? sample_latency(end, samples, result) : bench_fail(end, "out of memory");

	free(samples);
	return done;
}

/* Keeps the send queue busy for a time, and waits for the last completion. */
static bool stream(struct bench_end *end, uint64_t duration)
{
	const uint8_t *buffer = end->test.opcode == ROI_OP_READ ? end->inbox : end->outbox;
	uint32_t fitting = BYTES_IN_FLIGHT / end->test.size;
	uint32_t depth = fitting > BENCH_DEPTH ? BENCH_DEPTH : fitting < 2 ? 2 : fitting;
	uint32_t batch = (depth * BENCH_BATCH + BENCH_DEPTH - 1) / BENCH_DEPTH;
	uint64_t until = clock_now() + duration;

	do {
		while (end->posted + batch - end->completed > depth)
			if (!bench_poll(end))
				return false;
		if (!bench_post(end, end->test.opcode, buffer, batch, true))
			return false;
	} while (clock_now() < until);
	return drain(end);
}

static bool measure_bandwidth(struct bench_end *end, struct bench_result *result)
{
	uint64_t duration = end->test.milliseconds * UINT64_C(1000000);

	if (!stream(end, duration / WARM_UP_SHARE))
		return false;
	/* What is checked afterwards must come from the measured part. */
	if (end->test.opcode == ROI_OP_READ)
		memset(end->inbox, 0, end->test.size);
	else
		fill_outbox(end);

	uint64_t start = clock_now(), before = end->completed;
	if (!stream(end, duration))
		return false;
	result->seconds = (double)(clock_now() - start) / 1e9;
	result->messages = end->completed - before;
	return end->test.opcode == ROI_OP_READ || transfer(end, ROI_OP_READ);
}

bool bench_measure(struct bench_end *end, roi_device *device, const char *host, uint16_t port,
		   struct bench_result *result)
{
	roi_qp_report report = {.size = sizeof(report)};

	*result = (struct bench_result){0};
	fill_outbox(end);
	if (!connect_end(end, device, host, port))
		return false;
	if (end->test.opcode == ROI_OP_READ && !transfer(end, ROI_OP_WRITE))
		return false;
	if (!(end->test.kind == BENCH_LATENCY ? measure_latency : measure_bandwidth)(end, result))
		return false;
	roi_qp_inspect(end->qp, &report);
	snprintf(result->link, sizeof(result->link), "%s", report.link);
	return check_inbox(end);
}
