/* The pair harness: two processes run the same verbs code against each other. Any failure ends both. */
#ifndef ROI_BENCH_PAIR_H
#define ROI_BENCH_PAIR_H

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CHECK(condition) ((condition) ? (void)0 : pair_fail(__FILE__, __LINE__, #condition))

enum {
	PAIR_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
		      IBV_ACCESS_REMOTE_ATOMIC,
	PAIR_QKEY = 0x1234,
	PAIR_INLINE = 16,
	PAIR_BATCH = 50,
};

/* What this process holds. Resident memory includes the pages that it shares. */
struct footprint {
	long resident_bytes, mappings, descriptors;
};

/* Where a datagram queue pair sends. */
struct pair_destination {
	struct ibv_ah *ah;
	uint32_t number;
};

/* True in the process that was started, or in the client, which does the printing. */
extern bool pair_leads;

_Noreturn void pair_fail(const char *file, int line, const char *what);

/* Forks. It comes before any verbs call. */
void pair_start(void);

/* The same, for a server and a client that were started apart. The server has no `address`. Each
 * becomes `count` processes, and every one of them has a partner. */
void pair_start_apart(const char *address, long count);

/* Gives the exit status: 0 if the processes forked here finished too. */
int pair_finish(void);

/* Trades `length` bytes with the other process, and so waits for it. */
void pair_swap(const void *mine, void *theirs, size_t length);
void pair_meet(void);

/* Keeps the calling thread on a CPU that the other process's does not use, if there are two. */
void pair_pin(bool pinned);

struct ibv_context *pair_open_device(void);
struct ibv_qp_init_attr pair_qp_attributes(struct ibv_cq *cq);

/* Makes up to PAIR_BATCH reliable queue pairs, ready to send to those that the other process makes. */
void pair_connect(struct ibv_pd *pd, struct ibv_cq *cq, struct ibv_qp **qps, int count);

/* Readies one queue pair, reliable or not, to send to the one that the other process gives. */
struct pair_destination pair_link(struct ibv_qp *qp);

void pair_post_receive(struct ibv_qp *qp, const struct ibv_mr *mr, void *bytes, uint32_t length);
void pair_await(struct ibv_cq *cq, int completions);

/* Waits for an event, and arms its queue again. */
void pair_take_event(struct ibv_comp_channel *events);

double pair_seconds(void);
void pair_sort(double *figures, size_t count);
struct footprint pair_footprint(void);

/* A whole number from `least` to `most`, or -1. */
long pair_parse(const char *text, long least, long most);

#endif
