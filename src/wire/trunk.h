/* What the hellos of a lane and of a channel say about trunks. See docs/wire.md. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
	MAX_PATHS = 8,
	PATHS_MAX_SIZE = 2 + 16 * MAX_PATHS,
	PROOF_SIZE = 16,
	LANE_TERMS_SIZE = 48 + PROOF_SIZE,
};

/* Where an end that asks for failover takes calls. */
struct paths {
	uint16_t port; /* 0: it does not ask */
	uint8_t address_count;
	uint8_t addresses[MAX_PATHS][16];
};

/* Returns the length written, at most PATHS_MAX_SIZE. */
size_t paths_encode(uint8_t *bytes, const struct paths *paths);
bool paths_decode(const uint8_t *bytes, size_t length, struct paths *paths);

enum lane_word {
	/* A caller's. */
	LANE_FIRST = 1,	 /* of a new trunk, unless the two have one */
	LANE_FRESH = 2,	 /* of a new trunk in any case */
	LANE_ADD = 3,	 /* another of a trunk */
	LANE_RESUME = 4, /* in place of a lost connection */
	LANE_POKE = 5,	 /* asks the lane's maker to resume it, and carries nothing */
	LANE_STRAND = 6, /* one more connection for a lane's long payloads */
	/* The answers. All but the first end the connection. */
	LANE_WELCOME = 16,
	LANE_TWIN = 17,	   /* the two have a trunk already, which the caller knows as `name` */
	LANE_UNKNOWN = 18, /* there is no such trunk or lane, or the proof is wrong */
	LANE_NOTED = 19,   /* a poke, or a call that another has overtaken */
	LANE_FULL = 20,
};

enum lane_flags {
	LANE_FAILOVER = 1 << 0, /* for channels that ask for it */
	LANE_PRIVATE = 1 << 1,	/* for one channel, which chooses its path */
};

struct lane_terms {
	uint8_t word; /* enum lane_word, or 0 if there are no terms */
	uint8_t flags, traffic_class;
	uint16_t port; /* where the sender takes calls for as long as the trunk lasts, or 0 */
	uint32_t lane, epoch;
	uint32_t received; /* notices; with LANE_STRAND, the strand's number */
	uint64_t token;	   /* of the sender's process: a hint, which proves nothing */
	uint64_t door;	   /* of the listener that was called */
	/* For a new trunk, what the sender will know it by. Afterwards, what the receiver does. */
	uint64_t name;
	uint8_t proof[PROOF_SIZE]; /* the sender's secret */
};

void lane_terms_encode(uint8_t *bytes, const struct lane_terms *terms);
bool lane_terms_decode(const uint8_t *bytes, size_t length, struct lane_terms *terms);

/* In a CONTROL_CLOSE. */
enum close_reason {
	CLOSE_ENDED = 0,
	CLOSE_REJECTED = 1, /* the payload is a hello */
	CLOSE_NO_DOOR = 2,
	CLOSE_BUSY = 3,
};
