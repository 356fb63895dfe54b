/* One request to the fabric manager, and its answer as it comes together. */
#pragma once

#include "base/list.h"
#include "wire/fabric.h"

#include <roi/status.h>

/* The records of an answer, for free(). Those past `most` are not fetched. */
struct answer {
	uint32_t most, count;
	struct fabric_message *records;
};

/* It lives on its caller's stack. */
struct call {
	struct list waiting;
	struct fabric_message request;
	struct answer *answer;
	uint64_t send_at; /* 0 while the manager has it */
	bool held_back;	  /* by a new master, in its grace period */
	bool finished, out_of_memory;
	struct fabric_done done;
};

/* Forgets the part of the answer that has come. */
void call_start_over(struct call *call, uint64_t send_at);

/* Takes a message that has the request's id. It may finish the call, or set `send_at`. */
void call_take(struct call *call, const struct fabric_message *message, uint64_t now);

/* Its result. If it is not finished, `trouble` says why no manager is there, or is NULL. */
roi_status call_outcome(const struct call *call, const char *trouble);
