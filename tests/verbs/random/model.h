/* One connection, and a model of what it must do.
 *
 * The model applies each request to a copy of the target's memory when it is posted, so the device must
 * behave as if requests ran one at a time, in order. A request that would race with an outstanding Read
 * or atomic is fenced, as a program has to. An unreliable connection, or a pair of datagram queue
 * pairs, is given a receive for each message, and must then lose nothing either. */
#ifndef TESTS_VERBS_RANDOM_MODEL_H
#define TESTS_VERBS_RANDOM_MODEL_H

#include "../fixture/fixture.h"

#include <stdatomic.h>

#define DEPTH 16
#define LONGEST (320 * KIB)
#define LONGEST_DATAGRAM KIB
#define POOL_SIZE (2 * LONGEST)
#define TARGET_SIZE (2 * LONGEST)

struct posted {
	enum ibv_wr_opcode opcode;
	bool signalled, doomed, counts, is_folded;
	uint32_t remote_at, length;
};

struct message {
	bool is_write, has_immediate;
	uint32_t from, length;
};

/* An end's registered memory. */
struct buffers {
	uint8_t target[TARGET_SIZE];
	uint8_t results[DEPTH][LONGEST];
	uint8_t inbox[DEPTH][LONGEST];
};

/* Requests are numbered from 0 in each life of a connection, and so are messages and receives. */
struct side {
	struct end end;
	struct side *peer;
	struct buffers *buffers;
	uint8_t target_model[TARGET_SIZE];
	uint8_t result_models[DEPTH][LONGEST];
	struct posted requests[DEPTH];
	struct message messages[4 * DEPTH]; /* those sent to this side */
	uint32_t posted, completed;
	uint32_t messages_sent, messages_acknowledged, messages_received;
	uint32_t receives_posted, receives_completed;
	uint32_t qkey;
	uint64_t next_count;
	bool may_fail; /* the test has broken the connection, so any request may be the first to fail */
	bool sends_failed, receives_failed;
};

/* What all threads share: the source of all data, and a word that they all add to. */
struct commons {
	uint8_t pool[POOL_SIZE];
	uint64_t counter;
	struct ibv_mr *mr;
	atomic_uint_fast64_t additions_posted, additions_done, requests_done;
};

extern struct commons commons;

static inline bool is_reliable(const struct side *side)
{
	return side->end.shape.type == IBV_QPT_RC;
}

static inline bool is_datagram(const struct side *side)
{
	return side->end.shape.type == IBV_QPT_UD;
}

void seed_thread(uint64_t seed);
uint32_t below(uint32_t bound);

/* Each does nothing if the queue is full. */
void post_random_request(struct side *side, bool signalled);
void post_doomed_request(struct side *side);
/* A long Read whose second half lands on its first. Summed where it landed, it has a wrong CRC. */
void post_folded_read(struct side *side);
/* An empty Send. On an unreliable connection, every earlier message must have been received. */
void post_marker(struct side *side);
void post_one_receive(struct side *side);

void take_completion(const struct ibv_wc *wc);
/* With nothing outstanding: checks the target's memory, or adopts it if the outcome is unknown. */
void check_target(struct side *side, bool is_known);
void begin_life(struct side *side);

#endif
