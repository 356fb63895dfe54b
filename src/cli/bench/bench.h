/* What the two ends of `roi bench` share. Each test has a connection of its own. */
#pragma once

#include <roi/roi.h>

enum {
	BENCH_DEFAULT_PORT = 7480,
	BENCH_MAGIC = 0x726f6201, /* "rob" and the protocol's version */
	BENCH_MAX_SIZE = 64 << 20,
	BENCH_MAX_MS = 600 * 1000,
	BENCH_GRACE_MS = 30 * 1000, /* beyond a test's own time, before an end gives up */
	BENCH_DEPTH = 512,
	BENCH_BATCH = 32,
};

enum bench_kind { BENCH_LATENCY, BENCH_BANDWIDTH };

struct bench_test {
	enum bench_kind kind;
	roi_opcode opcode;
	uint32_t size;
	uint32_t milliseconds;
};

/* The private data in both directions, in network order. */
struct bench_hello {
	uint32_t magic;
	uint8_t kind, opcode, reserved[2];
	uint32_t size, milliseconds;
	uint64_t inbox_address;
	uint32_t inbox_key;
	uint32_t reserved_word;
};

struct bench_end {
	struct bench_test test;
	roi_pd *pd;
	roi_cq *cq;
	roi_qp *qp;
	roi_mr *mr;
	roi_connection *connection;
	uint8_t *inbox, *outbox; /* each holds one message */
	uint64_t peer_address;
	uint32_t peer_key;
	uint32_t inline_size;
	uint64_t posted, completed; /* requests on the send queue */
	uint64_t signaled;	    /* `posted` as of the last signalled request */
	uint64_t received, receives_posted;
	uint64_t deadline;
	uint32_t polls;
	bool flushed; /* the connection has ended */
	char problem[600];
};

struct bench_result {
	uint64_t messages;
	double seconds;
	double min_us, median_us, p99_us; /* of a latency test */
	char link[16];
};

/* Calls that return false have filled in `problem`. */
bool bench_fail(struct bench_end *end, const char *format, ...) __attribute__((format(printf, 2, 3)));

bool bench_open(struct bench_end *end, roi_device *device, const struct bench_test *test);
void bench_close(struct bench_end *end);
struct bench_hello bench_hello(const struct bench_end *end);

/* Reads the peer's hello. False if it is not one or is out of bounds. */
bool bench_read_hello(roi_connection *connection, struct bench_test *test, uint64_t *address,
		      uint32_t *key);

/* Posts `count` like requests, at most BENCH_BATCH, on `buffer` and the peer's inbox. */
bool bench_post(struct bench_end *end, roi_opcode opcode, const uint8_t *buffer, uint32_t count,
		bool signaled);

/* Keeps the receive queue nearly full. */
bool bench_post_receives(struct bench_end *end);

/* Polls once, and counts what completed. */
bool bench_poll(struct bench_end *end);

/* The last byte of the message in round `round`: never 0, and never that of the round before. */
static inline uint8_t bench_marker(uint64_t round)
{
	return (uint8_t)(1 + round % 255);
}

/* Polls until the message of a round, counted from 0, is in the inbox. */
bool bench_await_message(struct bench_end *end, uint64_t round);

/* The client's side of a test, on an open end. */
bool bench_measure(struct bench_end *end, roi_device *device, const char *host, uint16_t port,
		   struct bench_result *result);

/* Serves tests until a signal ends the process. Returns the exit status if it cannot. */
int bench_serve(roi_client *client, roi_device *device, const char *host, uint16_t port);
