/* The system's libibverbs and librdmacm.
 *
 * They are loaded into a linker namespace of their own, where no preloaded library can stand in for
 * them or for the C library below them. So they have their own errno: use stock_fail(). */
#pragma once

#include <roi/driver.h>

#include <errno.h>
#include <infiniband/verbs.h>
#include <locale.h>
#include <rdma/rdma_cma.h>

/* The data path's verbs are inline, and go through the context's own table. */
#define STOCK_CALLS(X)                \
	X(uselocale)                  \
	X(ibv_get_device_list)        \
	X(ibv_open_device)            \
	X(ibv_close_device)           \
	X(ibv_query_device)           \
	X(ibv_query_port)             \
	X(_ibv_query_gid_ex)          \
	X(ibv_query_pkey)             \
	X(ibv_get_async_event)        \
	X(ibv_ack_async_event)        \
	X(ibv_alloc_pd)               \
	X(ibv_dealloc_pd)             \
	X(ibv_reg_mr_iova2)           \
	X(ibv_dereg_mr)               \
	X(ibv_create_comp_channel)    \
	X(ibv_destroy_comp_channel)   \
	X(ibv_create_cq)              \
	X(ibv_resize_cq)              \
	X(ibv_destroy_cq)             \
	X(ibv_get_cq_event)           \
	X(ibv_ack_cq_events)          \
	X(ibv_create_qp)              \
	X(ibv_modify_qp)              \
	X(ibv_query_qp)               \
	X(ibv_destroy_qp)             \
	X(ibv_attach_mcast)           \
	X(ibv_detach_mcast)           \
	X(ibv_create_srq)             \
	X(ibv_modify_srq)             \
	X(ibv_query_srq)              \
	X(ibv_destroy_srq)            \
	X(ibv_create_ah)              \
	X(ibv_destroy_ah)             \
	X(rdma_create_event_channel)  \
	X(rdma_destroy_event_channel) \
	X(rdma_get_cm_event)          \
	X(rdma_ack_cm_event)          \
	X(rdma_create_id)             \
	X(rdma_destroy_id)            \
	X(rdma_set_option)            \
	X(rdma_bind_addr)             \
	X(rdma_listen)                \
	X(rdma_resolve_addr)          \
	X(rdma_resolve_route)         \
	X(rdma_init_qp_attr)          \
	X(rdma_connect)               \
	X(rdma_establish)             \
	X(rdma_accept)                \
	X(rdma_reject)                \
	X(rdma_disconnect)

/* The header's macro would hide the function. */
#undef ibv_query_port

struct stock {
#define STOCK_MEMBER(name) __typeof__(name) *(name);
	STOCK_CALLS(STOCK_MEMBER)
#undef STOCK_MEMBER
	int *(*errno_location)(void);
};

extern struct stock stock;

/* Whether the kernel has a device for programs, found without loading anything. */
bool stock_has_devices(void);

roi_status stock_load(void);

/* Prepares this thread for calls that parse text, as librdmacm's do. */
void stock_enter(void);

/* Reports that `call` failed with `error`. One that is not positive stands for the libraries' errno. */
roi_status stock_fail(const char *call, int error);

/* ROI_OK if `result` is 0, else stock_fail(). */
roi_status stock_check(const char *call, int result);
