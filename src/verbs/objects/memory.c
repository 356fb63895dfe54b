/* Memory regions and windows. */
#include "verbs/objects/calls.h"

#include <stdlib.h>

enum {
	RIGHTS = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS | IBV_ACCESS_MW_BIND,
	KNOWN_ACCESS = RIGHTS | IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB |
		       IBV_ACCESS_OPTIONAL_RANGE,
};

_Static_assert(SAME(IBV_ACCESS_LOCAL_WRITE, ROI_ACCESS_LOCAL_WRITE) &&
		       SAME(IBV_ACCESS_REMOTE_WRITE, ROI_ACCESS_REMOTE_WRITE) &&
		       SAME(IBV_ACCESS_REMOTE_READ, ROI_ACCESS_REMOTE_READ) &&
		       SAME(IBV_ACCESS_REMOTE_ATOMIC, ROI_ACCESS_REMOTE_ATOMIC) &&
		       SAME(IBV_ACCESS_MW_BIND, ROI_ACCESS_BIND),
	       "rights pass through unchanged");

struct ibv_mr *register_plain(struct ibv_pd *pd, void *address, size_t length, int access)
	SYMBOL(ibv_reg_mr);
struct ibv_mr *register_at(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, int access)
	SYMBOL(ibv_reg_mr_iova);

static int check_access(const char *verb, unsigned access)
{
	if (access & ~(unsigned)KNOWN_ACCESS)
		return face_refuse(verb, EINVAL, "unknown access flags %#x",
				   access & ~(unsigned)KNOWN_ACCESS);
	return 0;
}

static roi_mr_attr describe(void *address, size_t length, uint64_t iova, unsigned access)
{
	roi_mr_attr attr =
		ROI_STRUCT(roi_mr_attr, .address = address, .length = length, .access = access & RIGHTS,
			   .flags = ROI_MR_IOVA, .iova = access & IBV_ACCESS_ZERO_BASED ? 0 : iova);

	if (access & IBV_ACCESS_ON_DEMAND)
		attr.flags |= ROI_MR_ON_DEMAND;
	if (access & IBV_ACCESS_RELAXED_ORDERING)
		attr.flags |= ROI_MR_RELAXED;
	return attr;
}

static bool is_implicit(const void *address, size_t length, unsigned access)
{
	return !address && length == SIZE_MAX && access & IBV_ACCESS_ON_DEMAND;
}

static void record(struct mr *mr, struct ibv_pd *pd, const roi_mr_attr *attr, unsigned access)
{
	mr->ibv.pd = pd;
	mr->ibv.addr = attr->address;
	mr->ibv.length = attr->length;
	mr->ibv.lkey = roi_mr_local_key(mr->handle);
	mr->ibv.rkey = roi_mr_remote_key(mr->handle);
	mr->access = access;
	mr->iova = attr->iova;
}

static struct ibv_mr *create(const char *verb, struct ibv_pd *pd, const roi_mr_attr *attr,
			     unsigned access)
{
	roi_pd *domain = pd_handle(pd);

	if (!domain || check_access(verb, access))
		return NULL;

	struct mr *mr = face_allocate(verb, sizeof(*mr));
	if (!mr || face_result(verb, roi_mr_register(domain, attr, &mr->handle)))
		return face_discard(mr);
	mr->ibv.context = pd->context;
	mr->ibv.handle = object_add(&mr->object, pd->context, KIND_MR);
	OBJECT_USE(mr, FACE(pd, pd));
	record(mr, pd, attr, access);
	return &mr->ibv;
}

struct ibv_mr *mr_register(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
			   unsigned access)
{
	roi_mr_attr attr = describe(address, length, iova, access);

	return create("ibv_reg_mr", pd, &attr, access);
}

/* It is an implicit region with no memory behind it. */
struct ibv_mr *mr_create_null(struct ibv_pd *pd)
{
	unsigned access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_ON_DEMAND;
	roi_mr_attr attr = describe(NULL, SIZE_MAX, 0, access);

	attr.flags |= ROI_MR_NULL;
	return create("ibv_alloc_null_mr", pd, &attr, access);
}

struct ibv_mr *register_plain(struct ibv_pd *pd, void *address, size_t length, int access)
{
	return mr_register(pd, address, length, (uintptr_t)address, (unsigned)access);
}

struct ibv_mr *register_at(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, int access)
{
	return mr_register(pd, address, length, iova, (unsigned)access);
}

static int check_changes(const struct mr *mr, int flags, const struct ibv_pd *pd, bool has_range,
			 unsigned access)
{
	const char *verb = "ibv_rereg_mr";

	if (mr->dm || is_implicit(mr->ibv.addr, mr->ibv.length, mr->access))
		return face_refuse(verb, EINVAL,
				   "implicit, null and device-memory regions cannot change");
	if (!flags || flags & ~IBV_REREG_MR_FLAGS_SUPPORTED)
		return face_refuse(verb, EINVAL, "bad flags %#x", (unsigned)flags);
	if (flags & IBV_REREG_MR_CHANGE_TRANSLATION && !has_range)
		return face_refuse(verb, EINVAL, "the new range needs an address and a length");
	if (flags & IBV_REREG_MR_CHANGE_PD && !pd)
		return face_refuse(verb, EINVAL, "the new protection domain is missing");
	if (access && !(flags & IBV_REREG_MR_CHANGE_ACCESS))
		return face_refuse(verb, EINVAL, "access is given without IBV_REREG_MR_CHANGE_ACCESS");
	return check_access(verb, access);
}

EXPORT int ibv_rereg_mr(struct ibv_mr *ibv, int flags, struct ibv_pd *pd, void *address, size_t length,
			int new_access)
{
	struct mr *mr = FACE(mr, ibv);
	unsigned access = flags & IBV_REREG_MR_CHANGE_ACCESS ? (unsigned)new_access : mr->access;

	if (check_changes(mr, flags, pd, address && length, (unsigned)new_access))
		return IBV_REREG_MR_ERR_INPUT;
	if (!(flags & IBV_REREG_MR_CHANGE_PD))
		pd = ibv->pd;

	roi_pd *domain = pd_handle(pd);
	roi_mr_attr attr = flags & IBV_REREG_MR_CHANGE_TRANSLATION
				   ? describe(address, length, (uintptr_t)address, access)
				   : describe(ibv->addr, ibv->length, mr->iova, access);

	/* Programs count on it, since Mellanox adapters do. */
	if (!(flags & IBV_REREG_MR_CHANGE_TRANSLATION))
		attr.flags |= ROI_MR_KEEP_KEYS;
	if (!domain || face_result(__func__, roi_mr_reregister(mr->handle, domain, &attr)))
		return IBV_REREG_MR_ERR_CMD;
	object_swap_parent(&mr->object, &FACE(pd, ibv->pd)->object, &FACE(pd, pd)->object);
	record(mr, pd, &attr, access);
	return 0;
}

EXPORT int ibv_dereg_mr(struct ibv_mr *ibv)
{
	struct mr *mr = FACE(mr, ibv);

	if (check_alive(__func__, &mr->object) ||
	    object_remove(__func__, &mr->object, roi_mr_deregister(mr->handle)))
		return errno;
	mr->handle = NULL;
	object_free(&mr->object, mr);
	return 0;
}

int mr_advise(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags, struct ibv_sge *sge,
	      uint32_t count)
{
	const char *verb = "ibv_advise_mr";
	roi_pd *domain = pd_handle(pd);

	if (!domain)
		return errno;
	if (flags & ~(uint32_t)IBV_ADVISE_MR_FLAG_FLUSH)
		return face_refuse(verb, EINVAL, "unknown flags %#x", flags);
	/* The device uses the process's own page tables, so pages that are present need nothing. */
	if (advice == IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT)
		return 0;
	if (advice != IBV_ADVISE_MR_ADVICE_PREFETCH && advice != IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE)
		return face_refuse(verb, EOPNOTSUPP, "unknown advice %u", advice);
	return face_result(verb, roi_mr_prefetch(domain, (const roi_sge *)sge, count,
						 advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE));
}

struct ibv_mw *mw_create(struct ibv_pd *pd, enum ibv_mw_type type)
{
	const char *verb = "ibv_alloc_mw";
	roi_pd *domain = pd_handle(pd);
	struct mw *mw = domain ? face_allocate(verb, sizeof(*mw)) : NULL;

	_Static_assert(SAME(IBV_MW_TYPE_1, ROI_MW_PER_PD) && SAME(IBV_MW_TYPE_2, ROI_MW_PER_QP),
		       "types");
	if (!mw || face_result(verb, roi_mw_create(domain, (roi_mw_type)type, &mw->handle)))
		return face_discard(mw);
	mw->ibv = (struct ibv_mw){
		.context = pd->context,
		.pd = pd,
		.rkey = roi_mw_key(mw->handle),
		.handle = object_add(&mw->object, pd->context, KIND_MW),
		.type = type,
	};
	OBJECT_USE(mw, FACE(pd, pd));
	return &mw->ibv;
}

int mw_destroy(struct ibv_mw *ibv)
{
	struct mw *mw = FACE(mw, ibv);

	if (check_alive("ibv_dealloc_mw", &mw->object) ||
	    object_remove("ibv_dealloc_mw", &mw->object, roi_mw_destroy(mw->handle)))
		return errno;
	mw->handle = NULL;
	object_free(&mw->object, mw);
	return 0;
}
