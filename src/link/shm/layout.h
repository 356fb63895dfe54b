/* What two ends share: one lane for each, holding its state, its grants and the ring that it writes.
 * All zeros is the starting state. The peer can write any of it at any time, so each value is read
 * once and checked, and none is used as an address in this process. */
#pragma once

#include "wire/segment.h"

#include <assert.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stddef.h>

enum {
	/* Raise it with any change here, or to struct segment. Ends that differ stay on TCP. */
	SHM_LAYOUT_VERSION = 3,

	SHM_LINE = 64,
	SHM_APART = 2 * SHM_LINE, /* processors fetch lines in pairs */
	SHM_LANE_SIZE = 512 * 1024,
	SHM_LANE_HEADER = 1024,
	SHM_RING_SIZE = SHM_LANE_SIZE - SHM_LANE_HEADER,
	SHM_MAX_PAYLOAD = 32 * 1024,
	SHM_GRANTS = 15,
};

/* A position counts bytes, with SHM_LANE_SIZE to a lap. A record's stamp is its position plus one of
 * these, so that what earlier laps left never matches. */
enum shm_record_kind {
	SHM_RECORD_SEGMENT = 1,
	SHM_RECORD_JUMP = 2, /* the next record starts a lap */
};

/* Records take whole lines. A short payload follows at once; a long one starts on the next line. */
struct shm_record {
	_Atomic uint64_t stamp; /* written last */
	struct segment segment;
};

enum shm_state {
	SHM_WAITING, /* it wants the doorbell */
	SHM_RUNG,
	SHM_POLLING,
	SHM_CLOSED, /* a hint to read the socket */
};

/* The bits above them are the channel that has them. */
enum shm_rights { SHM_READABLE = 1 << 0, SHM_WRITABLE = 1 << 1, SHM_CHANNEL_SHIFT = 2 };

struct shm_grant {
	_Atomic uint32_t stag; /* 0 while the entry is empty or changing */
	_Atomic uint32_t rights;
	_Atomic uint64_t offset, length, address;
};

/* A struct iovec of the copier's, which the kernel reads from here. */
struct shm_span {
	_Atomic uintptr_t address;
	_Atomic size_t length;
};

struct shm_lane {
	/* This end's, and seldom written. */
	alignas(SHM_APART) _Atomic uint32_t state;
	_Atomic uint32_t wants_room;

	/* The peer's: how far it has read this ring. */
	alignas(SHM_APART) _Atomic uint64_t head;

	/* The peer's copy to or from this end's memory; see direct.c. */
	alignas(SHM_APART) _Atomic uint32_t copying; /* the STag, or 0 */
	_Atomic int32_t copier;			     /* its thread */
	_Atomic uint64_t challenge;
	struct shm_span spans[2];

	/* This end's grants, and two addresses in its process. */
	alignas(SHM_APART) _Atomic uint64_t canary_address, challenge_address;
	struct shm_grant grants[SHM_GRANTS];

	alignas(SHM_LANE_HEADER) uint8_t ring[SHM_RING_SIZE];
};

/* The initiator's lane comes first. */
#define SHM_MAPPING_SIZE (2 * sizeof(struct shm_lane))

static_assert(sizeof(struct shm_lane) == SHM_LANE_SIZE, "the lane's header has outgrown its place");
static_assert(sizeof(struct shm_record) == 56, "the layout has changed, and needs a new version");

/* Orders earlier stores before later loads. */
static inline void shm_fence(void)
{
#ifdef __SANITIZE_THREAD__
	atomic_int any = 0; /* the sanitizer refuses fences */

	atomic_fetch_add(&any, 1);
#else
	atomic_thread_fence(memory_order_seq_cst);
#endif
}
