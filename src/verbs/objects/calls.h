/* What the files of objects/ call in one another, and what a context's table of operations holds. */
#pragma once

#include "verbs/data_path/calls.h"

/* query.c */
int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
		    struct ibv_device_attr_ex *attr, size_t size);
int query_port_ex(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr, size_t size);
int query_port_compat(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
	SYMBOL(ibv_query_port);
int query_rt_values(struct ibv_context *context, struct ibv_values_ex *values);

/* pd.c. A child of fork() finds an inherited domain new and empty. NULL if that fails. */
roi_pd *pd_handle(struct ibv_pd *pd);
struct ibv_td *td_create(struct ibv_context *context, struct ibv_td_init_attr *attr);
int td_destroy(struct ibv_td *td);
struct ibv_pd *parent_domain_create(struct ibv_context *context,
				    struct ibv_parent_domain_init_attr *attr);

/* memory.c */
struct ibv_mr *mr_register(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
			   unsigned access) SYMBOL(ibv_reg_mr_iova2);
struct ibv_mr *mr_create_null(struct ibv_pd *pd);
int mr_advise(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags, struct ibv_sge *sge,
	      uint32_t count);
struct ibv_mw *mw_create(struct ibv_pd *pd, enum ibv_mw_type type);
int mw_destroy(struct ibv_mw *mw);

/* device_memory.c */
struct ibv_dm *dm_create(struct ibv_context *context, struct ibv_alloc_dm_attr *attr);
int dm_destroy(struct ibv_dm *dm);
struct ibv_mr *dm_register(struct ibv_pd *pd, struct ibv_dm *dm, uint64_t offset, size_t length,
			   unsigned access);

/* channel.c */
roi_notifier *channel_notifier(struct ibv_comp_channel *channel);
int channel_attach(struct cq *cq);

/* Stops the queue's events, and waits until the program has acknowledged those that it took. */
void channel_detach(struct cq *cq);

/* cq.c */
struct ibv_cq_ex *cq_create_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr);
int cq_modify(struct ibv_cq *cq, struct ibv_modify_cq_attr *attr);
int cq_arm(struct ibv_cq *cq, int solicited_only);

/* xrcd.c */
struct ibv_xrcd *xrcd_open(struct ibv_context *context, struct ibv_xrcd_init_attr *attr);
int xrcd_close(struct ibv_xrcd *xrcd);

/* srq.c */
struct ibv_srq *srq_create_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr);
int srq_number(struct ibv_srq *srq, uint32_t *number);

/* qp.c */
struct ibv_qp *qp_create_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr);
struct ibv_qp *qp_open(struct ibv_context *context, struct ibv_qp_open_attr *attr);

/* qp_state.c */
struct ibv_qp_cap qp_capacity(const roi_qp_attr *attr);

/* ah.c */
int route_from_path(const char *verb, const struct ibv_ah_attr *path, roi_route *route);

/* multicast.c */
void multicast_leave_all(struct qp *qp);
