/* Two processes that run the same verbs code against each other. Any failure ends both. */
#ifndef ROI_BENCH_TWIN_H
#define ROI_BENCH_TWIN_H

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CHECK(condition) ((condition) ? (void)0 : twin_fail(__FILE__, __LINE__, #condition))

enum {
	TWIN_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
	TWIN_INLINE = 16,
	TWIN_BATCH = 50,
};

/* What this process holds. Resident memory includes the pages that it shares. */
struct footprint {
	long resident_bytes, mappings, descriptors;
};

/* True in the process that was started, which does the printing. */
extern bool twin_leads;

_Noreturn void twin_fail(const char *file, int line, const char *what);

/* Forks. It comes before any verbs call. */
void twin_start(void);

/* Gives the exit status: 0 if both processes finished. */
int twin_finish(void);

/* Trades `length` bytes with the other process, and so waits for it. */
void twin_swap(const void *mine, void *theirs, size_t length);
void twin_meet(void);

/* Keeps the calling thread on a CPU that the other process's does not use, if there are two. */
void twin_pin(bool pinned);

struct ibv_context *twin_open_device(void);
struct ibv_qp_init_attr twin_qp_attributes(struct ibv_cq *cq);

/* Makes up to TWIN_BATCH reliable queue pairs, ready to send to those that the other process makes. */
void twin_connect(struct ibv_pd *pd, struct ibv_cq *cq, struct ibv_qp **qps, int count);

void twin_post_receive(struct ibv_qp *qp, const struct ibv_mr *mr, void *bytes, uint32_t length);
void twin_await(struct ibv_cq *cq, int completions);

double twin_seconds(void);
struct footprint twin_footprint(void);

/* A whole number from `least` to `most`, or -1. */
long twin_parse(const char *text, long least, long most);

#endif
