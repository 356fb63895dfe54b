/* What either end needs: its queues, its buffer, and messages to the other. */
#include "base/clock.h"
#include "cli/bench/bench.h"

#include "base/aligned.h"
#include <endian.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 4096, INLINE_SIZE = 256, POLLS_BETWEEN_CHECKS = 4096, RECEIVES = 2 * BENCH_DEPTH };

bool bench_fail(struct bench_end *end, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(end->problem, sizeof(end->problem), format, arguments);
	va_end(arguments);
	return false;
}

static bool check(struct bench_end *end, roi_status status)
{
	return status == ROI_OK || bench_fail(end, "%s", roi_last_error());
}

static bool open_memory(struct bench_end *end)
{
	size_t box = ((size_t)end->test.size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;

	end->inbox = allocate_aligned(ALIGNMENT, 2 * box);
	if (!end->inbox)
		return bench_fail(end, "out of memory");
	memset(end->inbox, 0, 2 * box);
	end->outbox = end->inbox + box;

	roi_mr_attr memory = ROI_STRUCT(roi_mr_attr, .address = end->inbox, .length = 2 * box,
					.access = ROI_ACCESS_LOCAL_WRITE | ROI_ACCESS_REMOTE_WRITE |
						  ROI_ACCESS_REMOTE_READ);
	return check(end, roi_mr_register(end->pd, &memory, &end->mr));
}

static bool open_queues(struct bench_end *end, roi_device *device)
{
	roi_cq_attr cq = ROI_STRUCT(roi_cq_attr, .entries = BENCH_DEPTH + RECEIVES);
	roi_device_attr limits = {.size = sizeof(limits)};

	if (!check(end, roi_device_query(device, &limits)) ||
	    !check(end, roi_cq_create(device, &cq, &end->cq)))
		return false;
	if (end->test.size <= INLINE_SIZE && end->test.size <= limits.max_inline)
		end->inline_size = end->test.size;

	roi_qp_attr qp = ROI_STRUCT(roi_qp_attr, .send_cq = end->cq, .receive_cq = end->cq,
				    .send_requests = BENCH_DEPTH, .receive_requests = RECEIVES,
				    .send_sge = 1, .receive_sge = 1, .inline_size = end->inline_size);
	return check(end, roi_qp_create(end->pd, &qp, &end->qp));
}

bool bench_open(struct bench_end *end, roi_device *device, const struct bench_test *test)
{
	*end = (struct bench_end){
		.test = *test,
		.deadline = clock_now() + (test->milliseconds + (uint64_t)BENCH_GRACE_MS) * 1000000,
	};
	return check(end, roi_pd_create(device, &end->pd)) && open_memory(end) &&
	       open_queues(end, device);
}

void bench_close(struct bench_end *end)
{
	if (end->connection) {
		roi_connection_disconnect(end->connection);
		roi_connection_destroy(end->connection);
	}
	if (end->qp)
		roi_qp_destroy(end->qp);
	if (end->cq)
		roi_cq_destroy(end->cq);
	if (end->mr)
		roi_mr_deregister(end->mr);
	if (end->pd)
		roi_pd_destroy(end->pd);
	free(end->inbox);
}

struct bench_hello bench_hello(const struct bench_end *end)
{
	return (struct bench_hello){
		.magic = htobe32(BENCH_MAGIC),
		.kind = (uint8_t)end->test.kind,
		.opcode = (uint8_t)end->test.opcode,
		.size = htobe32(end->test.size),
		.milliseconds = htobe32(end->test.milliseconds),
		.inbox_address = htobe64((uintptr_t)end->inbox),
		.inbox_key = htobe32(roi_mr_remote_key(end->mr)),
	};
}

bool bench_read_hello(roi_connection *connection, struct bench_test *test, uint64_t *address,
		      uint32_t *key)
{
	roi_connection_info info = {.size = sizeof(info)};
	struct bench_hello hello;

	if (roi_connection_query(connection, &info) || info.private_data_length < sizeof(hello))
		return false;
	memcpy(&hello, info.private_data, sizeof(hello));
	*test = (struct bench_test){hello.kind, hello.opcode, be32toh(hello.size),
				    be32toh(hello.milliseconds)};
	*address = be64toh(hello.inbox_address);
	*key = be32toh(hello.inbox_key);
	return be32toh(hello.magic) == BENCH_MAGIC && hello.kind <= BENCH_BANDWIDTH &&
	       hello.opcode <= ROI_OP_READ && test->size >= 1 && test->size <= BENCH_MAX_SIZE &&
	       test->milliseconds <= BENCH_MAX_MS;
}

bool bench_post(struct bench_end *end, roi_opcode opcode, const uint8_t *buffer, uint32_t count,
		bool signaled)
{
	roi_sge sge = {(uintptr_t)buffer, end->test.size, roi_mr_local_key(end->mr)};
	roi_send requests[BENCH_BATCH];

	while (end->posted + count - end->completed > BENCH_DEPTH)
		if (!bench_poll(end))
			return false;
	for (uint32_t i = 0; i < count; i++)
		requests[i] = (roi_send){
			.id = ++end->posted,
			.opcode = opcode,
			.flags = end->inline_size && opcode != ROI_OP_READ ? ROI_SEND_INLINE : 0,
			.sge = &sge,
			.sge_count = 1,
			.remote_key = end->peer_key,
			.remote_address = end->peer_address,
		};
	if (signaled || end->posted - end->signaled >= BENCH_BATCH) {
		requests[count - 1].flags |= ROI_SEND_SIGNALED;
		end->signaled = end->posted;
	}
	return check(end, roi_post_send(end->qp, requests, count, NULL));
}

bool bench_post_receives(struct bench_end *end)
{
	roi_sge sge = {(uintptr_t)end->inbox, end->test.size, roi_mr_local_key(end->mr)};
	roi_receive requests[BENCH_BATCH];

	while (end->receives_posted - end->received + BENCH_BATCH <= RECEIVES) {
		for (uint32_t i = 0; i < BENCH_BATCH; i++)
			requests[i] = (roi_receive){.sge = &sge, .sge_count = 1};
		if (!check(end, roi_post_receive(end->qp, requests, BENCH_BATCH, NULL)))
			return false;
		end->receives_posted += BENCH_BATCH;
	}
	return true;
}

static bool explain(struct bench_end *end, roi_wc_status status)
{
	roi_qp_report report = {.size = sizeof(report)};

	roi_qp_inspect(end->qp, &report);
	end->flushed = status == ROI_WC_FLUSHED;
	return bench_fail(end, "%s%s%s",
			  end->flushed ? "the connection ended" : roi_wc_status_text(status),
			  *report.cause ? ": " : "", report.cause);
}

bool bench_poll(struct bench_end *end)
{
	roi_completion completions[BENCH_BATCH];
	uint32_t count;

	if (!check(end, roi_cq_poll(end->cq, completions, BENCH_BATCH, &count)))
		return false;
	for (uint32_t i = 0; i < count; i++) {
		if (completions[i].status != ROI_WC_OK)
			return explain(end, completions[i].status);
		if (completions[i].opcode == ROI_OP_RECEIVE)
			end->received++;
		else
			end->completed = completions[i].id;
	}
	if (++end->polls % POLLS_BETWEEN_CHECKS)
		return true;
	return clock_now() < end->deadline || bench_fail(end, "the peer did not finish in time");
}

static bool has_message(const struct bench_end *end, uint64_t round)
{
	if (end->test.opcode == ROI_OP_SEND)
		return end->received > round;
	/* The last byte of a Write is placed last. */
	return __atomic_load_n(&end->inbox[end->test.size - 1], __ATOMIC_ACQUIRE) ==
	       bench_marker(round);
}

bool bench_await_message(struct bench_end *end, uint64_t round)
{
	while (!has_message(end, round))
		if (!bench_poll(end))
			return false;
	return true;
}
