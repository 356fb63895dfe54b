/* Verbs that have no meaning on this device. Each must still be defined, or the stock library's would
 * be given our objects. None reads its arguments, so they are declared with none. */
#include "verbs/core/objects.h"

#define REFUSE(type, name, failure, reason)                   \
	type refuse_##name(void) SYMBOL(name);                \
	type refuse_##name(void)                              \
	{                                                     \
		face_refuse(#name, EOPNOTSUPP, "%s", reason); \
		return failure;                               \
	}

static const char no_sharing[] = "objects cannot be shared between processes";
static const char no_dma[] = "a software device does no DMA";
static const char no_ece[] = "the device has no enhanced connection options";
static const char no_counters[] = "the device has no completion counters";
static const char no_ethernet[] = "the kernel's IP stack chooses the Ethernet address";

REFUSE(void *, ibv_import_device, NULL, no_sharing)
REFUSE(void *, ibv_import_pd, NULL, no_sharing)
REFUSE(void *, ibv_import_mr, NULL, no_sharing)
REFUSE(void *, ibv_import_dm, NULL, no_sharing)
REFUSE(void, ibv_unimport_pd, , no_sharing)
REFUSE(void, ibv_unimport_mr, , no_sharing)
REFUSE(void, ibv_unimport_dm, , no_sharing)

REFUSE(void *, ibv_reg_dmabuf_mr, NULL, no_dma)
REFUSE(void *, ibv_alloc_dmah, NULL, no_dma)
REFUSE(int, ibv_dealloc_dmah, EOPNOTSUPP, no_dma)
REFUSE(int, ibv_dm_export_dmabuf_fd, -1, no_dma)

REFUSE(int, ibv_query_ece, EOPNOTSUPP, no_ece)
REFUSE(int, ibv_set_ece, EOPNOTSUPP, no_ece)

REFUSE(int, ibv_resolve_eth_l2_from_gid, -EOPNOTSUPP, no_ethernet)

REFUSE(void *, ibv_create_comp_cntr, NULL, no_counters)
REFUSE(int, ibv_destroy_comp_cntr, EOPNOTSUPP, no_counters)
REFUSE(int, ibv_set_comp_cntr, EOPNOTSUPP, no_counters)
REFUSE(int, ibv_set_err_comp_cntr, EOPNOTSUPP, no_counters)
REFUSE(int, ibv_inc_comp_cntr, EOPNOTSUPP, no_counters)
REFUSE(int, ibv_inc_err_comp_cntr, EOPNOTSUPP, no_counters)
REFUSE(int, ibv_read_comp_cntr, EOPNOTSUPP, no_counters)
REFUSE(int, ibv_read_err_comp_cntr, EOPNOTSUPP, no_counters)
REFUSE(int, ibv_qp_attach_comp_cntr, EOPNOTSUPP, no_counters)

int query_counters(struct ibv_context *context, void *caps, size_t size)
	SYMBOL(_ibv_query_comp_cntr_caps);

int query_counters(struct ibv_context *context, void *caps, size_t size)
{
	(void)context;
	memset(caps, 0, size);
	return face_refuse("ibv_query_comp_cntr_caps", EOPNOTSUPP, "%s", no_counters);
}
