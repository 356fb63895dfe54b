/* Regions and windows: the driver's memory operations, and those that a send queue carries out. */
#pragma once

#include "drivers/soft/memory/key.h"

#include <roi/driver.h>

roi_status regions_start(void);

/* The local key for any address. */
uint32_t region_reserved_key(void);

roi_status region_register(roi_mr *mr, roi_pd *pd, const roi_driver_region *region,
			   roi_driver_keys *keys);
roi_status region_reregister(roi_mr *mr, roi_pd *pd, const roi_driver_region *region,
			     roi_driver_keys *keys);
roi_status region_allocate(roi_mr *mr, roi_pd *pd, bool may_sleep, roi_driver_keys *keys);
roi_status region_deregister(roi_mr *mr);
roi_status region_prefetch(roi_pd *pd, const roi_sge *sge, uint32_t count, bool for_writing);
roi_status window_create(roi_mw *mw, roi_pd *pd, roi_mw_type type, uint32_t *key);
void window_destroy(roi_mw *mw);

/* Requests name their object by its new key, since the program may destroy it before they run. */
struct bind_request {
	uint64_t address, length;
	uint32_t key, region_key;
	uint16_t access;
	bool zero_based;
};

/* For the same reason, this holds a copy of its area. */
struct fast_register_request {
	uint64_t iova;
	uint32_t key;
	uint16_t access;
	bool on_demand, is_scattered;
	union {
		struct iovec only;
		struct {
			struct iovec *pieces; /* its own, until a key takes them; room for their pages
						 follows */
			uint32_t count;
		};
	};
};

roi_status fast_register_copy_area(struct fast_register_request *request, const roi_area *area);

/* For a request that will not run. */
void fast_register_drop(struct fast_register_request *request);

/* The key that a region or window will have under `tag`. */
uint32_t region_key_with_tag(const void *handle, uint8_t tag);

/* These return false with a message (base/error.h). The caller holds no pin. */
bool window_bind(const struct key_scope *scope, const struct bind_request *request);
bool region_fast_register(const struct key_scope *scope, struct fast_register_request *request);
bool key_invalidate(const struct key_scope *scope, uint32_t stag, bool by_peer);
