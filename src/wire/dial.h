/* The private data with which roi ends find a queue pair or a datagram service. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A tentative dial has one more word: the PSN that the dialling end expects. */
enum { DIAL_SIZE = 20, TENTATIVE_DIAL_SIZE = 24 };

enum dial_kind {
	DIAL_RC = 1,
	DIAL_UC = 2,
	DIAL_XRC = 3,
	DIAL_DATAGRAMS = 4, /* a connection for all datagrams between two listeners */
	/* On a program's port, before its own private data. The answer travels in a rejection, since
	 * no connection follows: `source` is the service's queue pair and `word` its Q_Key. */
	DIAL_LOOK_UP = 5,
	DIAL_FOUND = 6,
	/* In a rejection: `word` is an enum dial_refusal. */
	DIAL_REFUSED = 7,
};

enum dial_refusal {
	DIAL_NO_QP = 1,
	DIAL_WRONG_TYPE = 2,
	DIAL_WRONG_PEER = 3,
	DIAL_WRONG_PSN = 4,
	DIAL_IN_ERROR = 5,
	DIAL_BUSY = 6,
	DIAL_WRONG_PARTITION = 7,
	DIAL_NOT_READY = 8,
};

struct dial_message {
	uint8_t kind;
	uint16_t pkey;
	uint32_t target, source; /* queue pair numbers */
	uint32_t word;		 /* for a connection, the dialling end's starting PSN */
	bool is_tentative; /* no request waits for it, so it is not kept until the target is ready */
};

void dial_encode(uint8_t *bytes, const struct dial_message *message);

/* False if the bytes are not such a message. Bytes after DIAL_SIZE are left to the caller. */
bool dial_decode(const uint8_t *bytes, size_t length, struct dial_message *message);

const char *dial_refusal_text(uint32_t refusal);
