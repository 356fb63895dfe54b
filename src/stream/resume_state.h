/* What the parts of the resuming stream share.
 *
 * Offsets count data bytes from the start of the stream, modulo 2^32. */
#pragma once

#include "base/error.h"
#include "stream/resume.h"
#include "wire/mpa.h"

#include <string.h>

enum { RESUME_KEPT = 4 << 20, RESUME_LOOKAHEAD = 2048, RESUME_CANDIDATES = RESUME_MAX_ADDRESSES + 3 };

enum path_state {
	PATH_UP,
	PATH_SEARCHING,
	PATH_SWITCHING, /* our first bytes are on their way, and the peer's switch record is awaited */
	PATH_FAILED,
};

struct resume_output {
	uint8_t *kept;	 /* RESUME_KEPT bytes, touched only as far as they are needed */
	uint32_t origin; /* the offset whose byte is kept first */
	uint32_t acked, sent, written;
	uint32_t record_left;
	uint8_t header[MPA_HEADER_SIZE + RESUME_CALL_SIZE + RECORD_SWITCH_SIZE]; /* to go out first */
	uint8_t header_start, header_end;
	bool full, ended, end_sent;
	bool touched, has_pages; /* since the last review, and at all */
};

struct resume_input {
	uint32_t received, told;
	uint32_t record_left;
	uint8_t *bytes; /* `lookahead`, or what was read before the stream was wrapped */
	uint32_t start, end;
	bool ended;
	uint8_t lookahead[RESUME_LOOKAHEAD];
};

struct resume_search {
	struct stream *dials[RESUME_CANDIDATES]; /* those that are still opening */
	struct stream *left; /* kept open at first, so that the peer does not search as well */
	unsigned candidate;  /* the next to dial, at `next_at` */
	unsigned chosen;     /* the last that opened */
	unsigned round, refused_rounds;
	bool was_denied;	/* by TLS, and the log has said so */
	bool was_reset;		/* so the lost path itself may well work */
	bool answered, refused; /* in this round: something took a call, and the peer's host did not */
	uint64_t started_at, next_at, round_ends_at;
};

struct resume {
	struct stream stream;
	struct stream *lower; /* or NULL */
	enum path_state state;
	struct resume_output out;
	struct resume_input in;
	uint64_t tick_at, silent_since;

	struct resume_agreement agreement;
	uint32_t epoch;
	struct stream_steering alternate;
	struct resume_search search;
	uint64_t switch_by;
	char identity[CAUSE_SIZE], reason[CAUSE_SIZE];

	/* Under the table's lock. */
	struct list in_table;
	struct actor *holder;
	_Atomic(struct stream *) call;
	uint32_t call_epoch;
};

static inline struct resume *resume_of(struct stream *stream)
{
	return CONTAINER_OF(stream, struct resume, stream);
}

static inline bool resume_is_same_peer(const struct resume *resume, const struct stream *lower)
{
	return strcmp(resume->identity, lower->peer_identity ? lower->peer_identity : "") == 0;
}

/* resume.c */

/* Sends what is due of its own. True if nothing is left. */
bool resume_pump(struct resume *resume);

/* Frees what the peer has taken. False, after failing the stream, if that was never sent. */
bool resume_take_ack(struct resume *resume, uint32_t received, uint32_t limit);

/* resume_search.c */

/* Advances the dials, and hands over one that has opened, or NULL. It may fail the stream. */
struct stream *resume_search(struct resume *resume, uint64_t now);

/* When to look again: soon at first, and seldom in a long outage. */
uint64_t resume_next_glance(const struct resume_search *search, uint64_t now);

/* The dial that was last handed over was turned away. */
void resume_note_refusal(struct resume *resume);

/* Logs it if TLS would not have this path, which trying again does not cure. */
void resume_note_denial(struct resume *resume, const struct stream *path);
void resume_stop_dialling(struct resume_search *search);

/* resume_switch.c */

enum path_loss { LOSS_RESET, LOSS_SILENCE, LOSS_LEFT };

/* Gives up the present path, and starts looking for another. */
void resume_lose_path(struct resume *resume, enum path_loss loss, const char *why);

/* Takes up a call, and advances the search. */
void resume_advance(struct resume *resume);

void resume_fail(struct resume *resume, int error, const char *format, ...) PRINTF_LIKE(3) COLD;
void resume_drop_lower(struct resume *resume, bool discard);

/* resume_calls.c */

void resume_enter_table(struct resume *resume);
void resume_leave_table(struct resume *resume);

/* Notes whom a call must kick. */
void resume_set_holder(struct resume *resume, struct actor *holder);

/* Takes a stream from the actor that watches it. */
void resume_unwatch(struct stream *lower);

/* The call that waits, or NULL. */
struct stream *resume_take_waiting_call(struct resume *resume, uint32_t *epoch);

/* Compares secrets in constant time. */
bool resume_same_secret(const uint8_t *a, const uint8_t *b, size_t length);
