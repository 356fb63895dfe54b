/* Protection domains, regions and windows.
 *
 * A key is valid on the queue pairs of its protection domain; that of a ROI_MW_PER_QP window, on one
 * queue pair. Bounds are exact to the byte. Once a key is revoked, nothing more is placed through it.
 */
#ifndef ROI_MEMORY_H
#define ROI_MEMORY_H

#include <roi/status.h>
#include <roi/work.h>
#include <sys/uio.h>

ROI_BEGIN_DECLS

/* Local reading is always allowed. Remote writes and atomics need ROI_ACCESS_LOCAL_WRITE too. */
enum roi_access {
	ROI_ACCESS_LOCAL_WRITE = 1 << 0,
	ROI_ACCESS_REMOTE_WRITE = 1 << 1,
	ROI_ACCESS_REMOTE_READ = 1 << 2,
	ROI_ACCESS_REMOTE_ATOMIC = 1 << 3,
	ROI_ACCESS_BIND = 1 << 4, /* windows may be bound to it */
	/* With ROI_HCA_FLUSH, for ROI_OP_FLUSH. To persist is to reach the file that is mapped. */
	ROI_ACCESS_FLUSH_GLOBAL = 1 << 8,
	ROI_ACCESS_FLUSH_PERSISTENT = 1 << 9,
};

enum roi_mr_flags {
	ROI_MR_IOVA = 1 << 0,	   /* requests address the first byte as `iova` */
	ROI_MR_ON_DEMAND = 1 << 1, /* pages are checked when used; a bad one fails the request */
	ROI_MR_RELAXED = 1 << 2,   /* bytes may be placed in any order until delivery */
	/* For roi_mr_reregister() of the same range: keep its pages, and its keys if the device can. */
	ROI_MR_KEEP_KEYS = 1 << 3,
	/* With ROI_HCA_NULL_MR: its range has no memory, reads as zeros and discards what is written.
	 * It can have no right but local writing. */
	ROI_MR_NULL = 1 << 4,
	ROI_MR_USER_BUF = 1 << 15, /* the memory is `length` bytes of `fd`, from `offset` */
};

typedef struct roi_mr_attr {
	size_t size;
	void *address;
	uint64_t length;
	uint32_t access; /* enum roi_access */
	uint32_t flags;	 /* enum roi_mr_flags */
	uint64_t iova;
	/* With ROI_MR_USER_BUF. roi keeps its own mapping, so `fd` may be closed. Requests address the
	 * first byte as `iova`, and the region is ROI_MR_RELAXED. */
	int fd;
	uint64_t offset;
} roi_mr_attr;

typedef enum roi_mw_type {
	ROI_MW_PER_PD = 1, /* InfiniBand's type 1 */
	ROI_MW_PER_QP = 2, /* type 2: tied to the queue pair that binds it, until invalidated */
} roi_mw_type;

ROI_API roi_status roi_pd_create(roi_device *device, roi_pd **pd);

/* ROI_BUSY while anything in the domain is left. */
ROI_API roi_status roi_pd_destroy(roi_pd *pd);

/* ROI_BAD_ADDRESS for memory that is unmapped, or read-only and asked for writing, and for a USER_BUF
 * that passes its file's end or cannot be mapped. ROI_INVALID if the rights do not go together or the
 * range wraps, and ROI_LIMIT past `max_region_size`. Pages that are unmapped or given back while they
 * are registered fail the requests that use them. */
ROI_API roi_status roi_mr_register(roi_pd *pd, const roi_mr_attr *attr, roi_mr **mr);

/* One key over a range of the process's addresses, whatever is mapped there at the time of use. A
 * length of 0 is the whole address space, which can have no remote right. Asking for one there is
 * ROI_INVALID, as is a range that wraps. */
ROI_API roi_status roi_mr_register_dma(roi_pd *pd, uint64_t address, uint64_t length, uint32_t access,
				       roi_mr **mr);

/* Gives the region a new domain, range and rights, and new keys. A failure changes nothing. It refuses
 * as roi_mr_register() does, with ROI_BUSY while a window is bound to it, and with ROI_INVALID for a
 * key from roi_mr_allocate(). */
ROI_API roi_status roi_mr_reregister(roi_mr *mr, roi_pd *pd, const roi_mr_attr *attr);

typedef enum roi_key_wait {
	ROI_KEY_SLEEP = 0,
	ROI_KEY_NOSLEEP = 1, /* no allocation, system call or waiting */
} roi_key_wait;

/* Takes a key, as a region that has no memory until ROI_OP_FAST_REGISTER. The process keeps a pool of
 * as many as the key-pool setting says, 64 by default. ROI_KEY_NOSLEEP draws on it, and gives
 * ROI_NO_RESOURCES if it is empty. ROI_KEY_SLEEP fills it again, and so does roi_mr_deregister() of
 * such a key. */
ROI_API roi_status roi_mr_allocate(roi_pd *pd, roi_key_wait wait, roi_mr **mr);

/* ROI_BUSY while a window is bound to it. */
ROI_API roi_status roi_mr_deregister(roi_mr *mr);

ROI_API uint32_t roi_mr_local_key(const roi_mr *mr);
ROI_API uint32_t roi_mr_remote_key(const roi_mr *mr);

/* Faults in the pages of on-demand regions ahead of their use. ROI_INVALID for another region's key,
 * ROI_DENIED for one of another domain or without the right, and ROI_BAD_ADDRESS for an unknown key, a
 * range outside it or a missing page. */
ROI_API roi_status roi_mr_prefetch(roi_pd *pd, const roi_sge *sge, uint32_t count, bool for_writing);

/* A window grants nothing until ROI_OP_BIND. Its key here is the one that it was created with; a bind
 * chooses the low 8 bits anew. An unknown type is ROI_INVALID. */
ROI_API roi_status roi_mw_create(roi_pd *pd, roi_mw_type type, roi_mw **mw);
ROI_API roi_status roi_mw_destroy(roi_mw *mw);
ROI_API uint32_t roi_mw_key(const roi_mw *mw);

/* The key of a window or region after a bind or fast registration with `key_tag`. */
static inline uint32_t roi_key_with_tag(uint32_t key, uint8_t key_tag)
{
	return (key & 0xffffff00U) | key_tag;
}

enum roi_iov_flags {
	ROI_IOV_USER_BUF = 1 << 3, /* the memory is `length` bytes of `fd`, from `offset` */
	ROI_IOV_ALT_LKEY = 1 << 4, /* use `alt_key`, whose range and domain then apply */
};

typedef struct roi_iov_attr {
	size_t size;
	const struct iovec *iov;
	uint32_t iov_count;
	uint32_t flags; /* enum roi_iov_flags */
	uint32_t alt_key;
	int fd;
	uint64_t offset, length;
} roi_iov_attr;

/* Fills a scatter list for memory that is not registered, with the device's reserved key. Adjacent
 * entries are joined and empty ones dropped; ROI_LIMIT if more than `room` remain. A bad address fails
 * the request that uses it. Only a USER_BUF needs `mapping`, which otherwise comes back NULL. An entry
 * that wraps is ROI_INVALID, and a USER_BUF that passes its file's end or cannot be mapped is
 * ROI_BAD_ADDRESS. */
ROI_API roi_status roi_iov_map(roi_device *device, const roi_iov_attr *attr, roi_sge *sge,
			       uint32_t room, uint32_t *count, roi_mapping **mapping);

/* Call it once the requests that use the list have completed. NULL is ignored. */
ROI_API roi_status roi_iov_unmap(roi_mapping *mapping);

enum roi_area_flags {
	ROI_VA_USER_BUF = 1 << 6, /* the memory is `length` bytes of `fd`, from `offset` */
};

typedef struct roi_area_attr {
	size_t size;
	const struct iovec *iov; /* of any alignment; requests see the entries end to end */
	uint32_t iov_count;
	uint32_t flags; /* enum roi_area_flags */
	int fd;
	uint64_t offset, length;
} roi_area_attr;

/* Prepares memory for any number of ROI_OP_FAST_REGISTER requests. ROI_INVALID with no entry or an
 * empty one, ROI_LIMIT past `max_area_spans`, and ROI_BAD_ADDRESS if one is not mapped. */
ROI_API roi_status roi_area_map(roi_device *device, const roi_area_attr *attr, roi_area **area);

/* Call it once every key that was registered over the area has been invalidated. */
ROI_API roi_status roi_area_unmap(roi_area *area);

ROI_END_DECLS

#endif
