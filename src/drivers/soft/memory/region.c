#include "drivers/soft/memory/region.h"

#include "base/error.h"
#include "drivers/soft/memory/region_cache.h"
#include "drivers/soft/memory/spans.h"
#include "drivers/soft/memory/watch.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static struct key *reserved;

static void describe(struct key *key, const roi_driver_region *region)
{
	key->view.memory = region->address;
	key->view.iova = region->iova;
	key->view.length = region->length;
	key->view.access = region->access;
	key->on_demand = region->on_demand;
	key->relaxed = region->relaxed;
	key->is_null = region->is_null;
	key->qp_serial = 0;
	key->region = NULL;
	atomic_store_explicit(&key->stream, 0, memory_order_relaxed);
}

/* Takes the memory that has been described, in `count` spans if it has any. */
static void take_memory(struct key *key, uint32_t count)
{
	bool is_written = key->view.access & ROI_ACCESS_LOCAL_WRITE;

	atomic_store_explicit(&key->guarded, key->on_demand, memory_order_relaxed);
	if (key->on_demand)
		return;
	if (!key->spans)
		watch_pages(&key->pages, key, key->view.memory, key->view.length, is_written);
	for (key->span_count = 0; key->span_count < count; key->span_count++)
		watch_pages(&key->span_pages[key->span_count], key,
			    key->spans[key->span_count].iov_base, key->spans[key->span_count].iov_len,
			    is_written);
}

/* Once the key is revoked. */
static void give_up_memory(struct key *key)
{
	watch_end(&key->pages);
	while (key->span_count)
		watch_end(&key->span_pages[--key->span_count]);
	free(key->spans);
	key->spans = NULL;
}

static roi_status no_keys(void)
{
	return fail(ROI_NO_RESOURCES, "no memory for another key");
}

roi_status regions_start(void)
{
	keys_start();
	watch_start();
	reserved = key_create(KEY_REGION, NULL);
	if (!reserved)
		return no_keys();
	describe(reserved, &(roi_driver_region){.length = UINT64_MAX,
						.access = ROI_ACCESS_LOCAL_WRITE,
						.on_demand = true});
	take_memory(reserved, 0);
	key_publish(reserved, reserved->stag);
	keys_fill_pool();
	return ROI_OK;
}

uint32_t region_reserved_key(void)
{
	return reserved->stag;
}

static roi_status check_region(const roi_driver_region *region)
{
	bool writable = region->access & ROI_ACCESS_LOCAL_WRITE;

	if ((region->access & REMOTE_CHANGES) && !writable)
		return fail(ROI_INVALID, "remote write and atomic rights need the local write right");
	if (region->length && region->iova + region->length - 1 < region->iova)
		return fail(ROI_INVALID, "%" PRIu64 " bytes at %#" PRIx64 " wrap past the last address",
			    region->length, region->iova);
	if (!region->on_demand && !watch_finds_usable(region->address, region->length, writable))
		return fail(ROI_BAD_ADDRESS, "%" PRIu64 " bytes at %p are not all mapped for %s",
			    region->length, region->address, writable ? "writing" : "reading");
	return ROI_OK;
}

static void hand_over(void *handle, struct key *key, roi_driver_keys *keys)
{
	roi_driver_set(handle, key);
	keys->local = keys->remote = key->stag;
}

static roi_status create_region(roi_pd *pd, const roi_driver_region *region, struct key **key)
{
	roi_status status = check_region(region);

	if (status)
		return status;
	*key = key_create(KEY_REGION, pd);
	if (!*key)
		return no_keys();
	describe(*key, region);
	take_memory(*key, 0);
	key_publish(*key, (*key)->stag);
	return ROI_OK;
}

roi_status region_register(roi_mr *mr, roi_pd *pd, const roi_driver_region *region,
			   roi_driver_keys *keys)
{
	struct key *key = NULL;
	roi_status status = create_region(pd, region, &key);

	if (key)
		hand_over(mr, key, keys);
	return status;
}

/* A bind counts itself while the region is pinned, so the count is final once the key is revoked. */
static roi_status revoke_region(struct key *key)
{
	lock_take(&key->lock);

	uint32_t was_valid = key->valid;

	if (!key->windows)
		key_revoke(key);

	unsigned windows = key->windows;

	if (windows)
		key->valid = was_valid;
	else
		key->kind = KEY_FREE;
	lock_release(&key->lock);
	if (windows)
		return fail(ROI_BUSY, "%u memory window%s bound to region %#x", windows,
			    windows == 1 ? " is" : "s are", was_valid);
	region_caches_forget(key);
	return ROI_OK;
}

static roi_status release_region(struct key *key)
{
	roi_status status = revoke_region(key);

	if (status)
		return status;
	give_up_memory(key);
	key_destroy(key);
	return ROI_OK;
}

/* The pages stay as they are, lost or not. */
static roi_status change_rights(struct key *key, roi_pd *pd, const roi_driver_region *region,
				roi_driver_keys *keys)
{
	roi_status status = check_region(region);

	if (status || (status = revoke_region(key)))
		return status;
	if (region->on_demand != key->on_demand)
		give_up_memory(key);
	describe(key, region);
	if (key->pages.key)
		key->pages.are_written = region->access & ROI_ACCESS_LOCAL_WRITE;
	else
		take_memory(key, 0);
	key->view.pd = pd;
	key->kind = KEY_REGION;
	key_publish(key, key->stag);
	keys->local = keys->remote = key->stag;
	return ROI_OK;
}

roi_status region_reregister(roi_mr *mr, roi_pd *pd, const roi_driver_region *region,
			     roi_driver_keys *keys)
{
	struct key *key = NULL, *old = roi_driver_get(mr);

	if (region->keeps_keys && old->kind == KEY_REGION && old->view.memory == region->address &&
	    old->view.length == region->length && old->view.iova == region->iova)
		return change_rights(old, pd, region, keys);

	roi_status status = create_region(pd, region, &key);

	if (!key)
		return status;
	status = release_region(old);
	if (status)
		release_region(key);
	else
		hand_over(mr, key, keys);
	return status;
}

roi_status region_allocate(roi_mr *mr, roi_pd *pd, bool may_sleep, roi_driver_keys *keys)
{
	struct key *key =
		may_sleep ? key_create(KEY_FAST_REGION, pd) : key_create_pooled(KEY_FAST_REGION, pd);

	if (may_sleep)
		keys_fill_pool();
	if (!key)
		return may_sleep ? no_keys() : fail(ROI_NO_RESOURCES, "the pool of keys is empty");
	hand_over(mr, key, keys);
	return ROI_OK;
}

roi_status region_deregister(roi_mr *mr)
{
	struct key *key = roi_driver_get(mr);
	bool was_allocated = key->kind == KEY_FAST_REGION;
	roi_status status = release_region(key);

	/* A program that never sleeps for a key must get back what it returns. */
	if (was_allocated)
		keys_fill_pool();
	return status;
}

static roi_status prefetch_one(const struct key_scope *scope, const roi_sge *sge, bool for_writing)
{
	uint32_t right = for_writing ? ROI_ACCESS_LOCAL_WRITE : 0;
	struct key *key;
	enum refusal refusal = key_pin(sge->key, scope, right, sge->address, sge->length, &key);
	char cause[CAUSE_SIZE];

	if (!refusal) {
		bool on_demand = key->on_demand && !key->spans && !key->is_null;
		void *memory = view_memory(&key->view, sge->address);
		bool usable = on_demand && pages_usable(memory, sge->length, for_writing);

		key_unpin(key);
		if (!on_demand)
			return fail(ROI_INVALID, "key %#x is not an on-demand region's", sge->key);
		if (usable)
			return ROI_OK;
	}
	key_explain(cause, sizeof cause, sge->key, scope, right, sge->address, sge->length);
	return fail(refusal == REFUSAL_NO_RIGHT || refusal == REFUSAL_WRONG_SCOPE ? ROI_DENIED
										  : ROI_BAD_ADDRESS,
		    "%s", cause);
}

roi_status region_prefetch(roi_pd *pd, const roi_sge *sge, uint32_t count, bool for_writing)
{
	roi_status status = ROI_OK;

	for (uint32_t i = 0; !status && i < count; i++)
		status = prefetch_one(&(struct key_scope){.pd = pd}, &sge[i], for_writing);
	return status;
}

roi_status window_create(roi_mw *mw, roi_pd *pd, roi_mw_type type, uint32_t *key)
{
	struct key *window = key_create(type == ROI_MW_PER_PD ? KEY_PD_WINDOW : KEY_QP_WINDOW, pd);

	if (!window)
		return no_keys();
	roi_driver_set(mw, window);
	*key = window->stag;
	return ROI_OK;
}

/* With the key's lock held. */
static void unbind(struct key *key)
{
	if (!key->valid)
		return;
	key_revoke(key);
	give_up_memory(key);
	if (key->region)
		key->region->windows--;
	key->region = NULL;
}

void window_destroy(roi_mw *mw)
{
	struct key *window = roi_driver_get(mw);

	lock_take(&window->lock);
	unbind(window);
	window->kind = KEY_FREE;
	lock_release(&window->lock);
	key_destroy(window);
}

uint32_t region_key_with_tag(const void *handle, uint8_t tag)
{
	const struct key *key = roi_driver_get(handle);

	return (key->stag & ~(uint32_t)KEY_TAG_MASK) | tag;
}

#define REFUSE(...) (fail(ROI_INVALID, __VA_ARGS__), false)

/* Checks the region's side of a bind, and counts the window in. */
static struct key *claim_region(const struct key_scope *scope, const struct bind_request *request)
{
	uint32_t rights =
		ROI_ACCESS_BIND | (request->access & REMOTE_CHANGES ? ROI_ACCESS_LOCAL_WRITE : 0);
	struct key *region;

	if (key_pin(request->region_key, scope, rights, request->address, request->length, &region)) {
		char cause[CAUSE_SIZE];

		key_explain(cause, sizeof cause, request->region_key, scope, rights, request->address,
			    request->length);
		fail(ROI_INVALID, "%s", cause);
		return NULL;
	}
	region->windows++;
	key_unpin(region);
	return region;
}

static bool bind_locked(struct key *window, const struct key_scope *scope,
			const struct bind_request *request)
{
	bool per_qp = window->kind == KEY_QP_WINDOW;

	if (window->view.pd != scope->pd || (!per_qp && window->kind != KEY_PD_WINDOW))
		return REFUSE("key %#x is not a window of this protection domain", request->key);
	if (per_qp && window->valid)
		return REFUSE("window %#x is still bound: invalidate it first", window->valid);
	if (per_qp ? !request->length : request->zero_based)
		return REFUSE(per_qp ? "a type 2 window cannot be bound to 0 bytes"
				     : "a type 1 window cannot be zero-based");

	struct key *region = request->length ? claim_region(scope, request) : NULL;

	if (request->length && !region)
		return false;
	unbind(window);
	if (!region) {
		window->stag = request->key;
		return true;
	}
	describe(window, &(roi_driver_region){
				 .address = view_memory(&region->view, request->address),
				 .length = request->length,
				 .iova = request->zero_based ? 0 : request->address,
				 .access = request->access & REMOTE_RIGHTS,
				 .on_demand = region->on_demand,
				 .relaxed = region->relaxed,
			 });
	window->region = region;
	window->qp_serial = per_qp ? scope->qp_serial : 0;
	key_publish(window, request->key);
	return true;
}

bool window_bind(const struct key_scope *scope, const struct bind_request *request)
{
	struct key *window = key_find_locked(request->key);

	if (!window)
		return REFUSE("window %#x has been destroyed", request->key);

	bool bound = bind_locked(window, scope, request);

	lock_release(&window->lock);
	return bound;
}

roi_status fast_register_copy_area(struct fast_register_request *request, const roi_area *area)
{
	uint32_t count;
	const struct iovec *pieces = roi_driver_area(area, &count, &request->on_demand);

	request->is_scattered = count > 1;
	if (!request->is_scattered) {
		request->only = *pieces;
		return ROI_OK;
	}
	request->count = count;
	request->pieces = calloc(count, sizeof *pieces + sizeof(struct pages));
	if (!request->pieces)
		return fail(ROI_NO_RESOURCES, "no memory for the area's %u pieces", count);
	memcpy(request->pieces, pieces, count * sizeof *pieces);
	return ROI_OK;
}

void fast_register_drop(struct fast_register_request *request)
{
	if (request->is_scattered)
		free(request->pieces);
	request->is_scattered = false;
}

static bool fast_register_locked(struct key *key, const struct key_scope *scope,
				 struct fast_register_request *request)
{
	roi_driver_region region = {
		.iova = request->iova, .access = request->access, .on_demand = request->on_demand};
	const struct iovec *pieces = request->is_scattered ? request->pieces : &request->only;
	uint32_t count = request->is_scattered ? request->count : 1;

	if (key->kind != KEY_FAST_REGION || key->view.pd != scope->pd)
		return REFUSE("key %#x was not allocated in this protection domain", request->key);
	if (key->valid)
		return REFUSE("key %#x is still registered: invalidate it first", key->valid);
	if (region.access & ROI_ACCESS_BIND)
		return REFUSE("windows cannot be bound to a fast registration");
	for (uint32_t i = 0; i < count; i++) {
		roi_driver_region piece = region;

		piece.address = pieces[i].iov_base;
		piece.length = pieces[i].iov_len;
		piece.iova += region.length;
		if (check_region(&piece))
			return false;
		region.length += piece.length;
	}
	key->spans = request->is_scattered ? request->pieces : NULL;
	key->span_pages = request->is_scattered ? (struct pages *)(request->pieces + count) : NULL;
	region.address = request->is_scattered ? NULL : pieces->iov_base;
	request->is_scattered = false;
	describe(key, &region);
	take_memory(key, key->spans ? count : 0);
	key_publish(key, request->key);
	return true;
}

bool region_fast_register(const struct key_scope *scope, struct fast_register_request *request)
{
	struct key *key = key_find_locked(request->key);

	if (!key)
		return REFUSE("key %#x has been freed", request->key);

	bool registered = fast_register_locked(key, scope, request);

	lock_release(&key->lock);
	return registered;
}

static bool invalidate_locked(struct key *key, const struct key_scope *scope, uint32_t stag,
			      bool by_peer)
{
	if (key->kind != KEY_FAST_REGION && key->kind != KEY_QP_WINDOW)
		return REFUSE("key %#x is neither a type 2 window nor a fast registration", stag);
	if (key->view.pd != scope->pd)
		return REFUSE("key %#x belongs to another protection domain", stag);
	if (key->stag != stag || (by_peer && !key->valid))
		return REFUSE("key %#x is not valid", stag);
	if (by_peer && (!(key->view.access & REMOTE_RIGHTS) ||
			(key->qp_serial && key->qp_serial != scope->qp_serial)))
		return REFUSE("key %#x grants nothing to this peer", stag);
	/* RFC 5040, 8.1.1, item 7. */
	if (by_peer && key->stream && key->stream != scope->qp_serial)
		return REFUSE("key %#x is in use by another queue pair's peer", stag);
	unbind(key);
	return true;
}

bool key_invalidate(const struct key_scope *scope, uint32_t stag, bool by_peer)
{
	struct key *key = key_find_locked(stag);

	if (!key)
		return REFUSE("key %#x is not registered", stag);

	bool invalidated = invalidate_locked(key, scope, stag, by_peer);

	lock_release(&key->lock);
	return invalidated;
}
