/* The key table: what each STag grants.
 *
 * A key's top 24 bits are drawn at random until they land on a free slot, so keys say nothing about
 * each other and a look-up is one load. Memory is touched only while its key is pinned, and revoking
 * waits for the pins to go. So whoever has a pin must not revoke, nor wait for one who does. */
#pragma once

#include "base/list.h"
#include "base/lock.h"
#include "drivers/soft/memory/pages.h"

#include <roi/memory.h>
#include <sys/uio.h>

enum { KEY_TAG_BITS = 8, KEY_TAG_MASK = 0xff };

enum {
	REMOTE_CHANGES = ROI_ACCESS_REMOTE_WRITE | ROI_ACCESS_REMOTE_ATOMIC,
	FLUSH_RIGHTS = ROI_ACCESS_FLUSH_GLOBAL | ROI_ACCESS_FLUSH_PERSISTENT,
	REMOTE_RIGHTS = REMOTE_CHANGES | ROI_ACCESS_REMOTE_READ | FLUSH_RIGHTS,
};

#define KEY_MANY_STREAMS UINT64_MAX

enum key_kind { KEY_FREE, KEY_REGION, KEY_FAST_REGION, KEY_PD_WINDOW, KEY_QP_WINDOW };

/* Why an access is refused. */
enum refusal {
	REFUSAL_NONE,
	REFUSAL_BAD_KEY,
	REFUSAL_WRONG_SCOPE,
	REFUSAL_NO_RIGHT,
	REFUSAL_WRAP,
	REFUSAL_BOUNDS,
	REFUSAL_UNMAPPED,
};

/* What an access is checked against. */
struct key_view {
	const roi_pd *pd; /* NULL: any */
	uint32_t access;
	uint64_t iova, length;
	uint8_t *memory; /* NULL for a key in several spans */
};

/* RFC 5041, 7.1, and RFC 5040, 7.2. `right` is of enum roi_access, or 0 for local reading. */
ALWAYS_INLINE enum refusal view_check(const struct key_view *view, const roi_pd *pd, uint32_t right,
				      uint64_t address, uint64_t length)
{
	const roi_pd *own = __atomic_load_n(&view->pd, __ATOMIC_RELAXED);

	if (UNLIKELY(own != pd) && own)
		return REFUSAL_WRONG_SCOPE;
	if (UNLIKELY((view->access & right) != right))
		return REFUSAL_NO_RIGHT;
	if (LIKELY(range_covers(view->iova, view->length, address, length)))
		return REFUSAL_NONE;
	return length && address + length - 1 < address ? REFUSAL_WRAP : REFUSAL_BOUNDS;
}

/* For a key in several spans, the offset into them. */
static inline uint8_t *view_memory(const struct key_view *view, uint64_t address)
{
	return (uint8_t *)((uintptr_t)view->memory + (address - view->iova));
}

/* Keys are recycled and never freed, so a stale pointer is safe to look at. */
struct key {
	atomic_uint pins;
	_Atomic uint32_t valid; /* the key that grants access now, or 0 */
	/* Its memory may be missing, so only the kernel touches it. See watch.h. */
	atomic_bool guarded;
	atomic_uint drainers; /* in key_drain() */

	/* These change only while it is not valid and has no pin. */
	struct key_view view;
	bool on_demand;
	bool relaxed;
	bool is_null;	     /* and on demand, so that every access goes through spans.h */
	struct iovec *spans; /* a fast region in several pieces */
	uint64_t qp_serial;  /* a KEY_QP_WINDOW's queue pair */
	struct key *region;  /* a window's, which is pinned with it */
	/* The one queue pair whose peer has used a fast region, 0, or KEY_MANY_STREAMS. */
	_Atomic uint64_t stream;

	/* Serialises binding, invalidation and release. It is taken with no pin. */
	struct lock lock;
	_Atomic enum key_kind kind;
	_Atomic uint32_t stag; /* the latest key, valid or not */
	atomic_uint windows;   /* bound to this region */

	struct lock cached_lock;
	struct list cached; /* see region_cache.h */
	struct key *next_free;

	struct pages pages, *span_pages; /* the latter has one for each of `spans` */
	uint32_t span_count;
};

/* Who asks. */
struct key_scope {
	const roi_pd *pd;
	uint64_t qp_serial;
};

void keys_start(void);

/* A key that is not yet valid. NULL if memory or the table is full. */
struct key *key_create(enum key_kind kind, const roi_pd *pd);

/* The same from the pool, with no allocation, system call or wait. NULL if it is empty. */
struct key *key_create_pooled(enum key_kind kind, const roi_pd *pd);
void keys_fill_pool(void);

/* For a key that is not valid. */
void key_destroy(struct key *key);

/* The key with these top 24 bits, valid or not, with its lock taken. NULL if there is none. */
struct key *key_find_locked(uint32_t stag);

void key_publish(struct key *key, uint32_t stag);

/* Once it returns, nothing is read or placed through the key. */
void key_revoke(struct key *key);

/* Waits for the accesses that have begun, while the key stays valid. False if it gave up. */
bool key_drain(struct key *key, bool is_patient);

/* Checks an access and pins the key. */
enum refusal key_pin(uint32_t stag, const struct key_scope *scope, uint32_t right, uint64_t address,
		     uint64_t length, struct key **key);

/* The same with no check of the access. NULL if the key is not valid. */
struct key *key_pin_unchecked(uint32_t stag);

/* Pins each valid key in turn, and then gives NULL. `*slot` starts at 0. It takes no lock. */
struct key *key_pin_next(uint32_t *slot);

/* The key whose pages these are. */
static inline struct key *key_owner(struct key *key)
{
	return UNLIKELY(key->region) ? key->region : key;
}

static inline void key_unpin(struct key *key)
{
	if (UNLIKELY(key->region))
		atomic_fetch_sub_explicit(&key->region->pins, 1, memory_order_release);
	atomic_fetch_sub_explicit(&key->pins, 1, memory_order_release);
}

/* Says why key_pin() refused, with the numbers involved. */
void key_explain(char *text, size_t size, uint32_t stag, const struct key_scope *scope, uint32_t right,
		 uint64_t address, uint64_t length);
