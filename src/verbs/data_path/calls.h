/* The calls made for every message. They never take face_lock. */
#pragma once

#include "verbs/core/objects.h"

/* poll.c */
int cq_poll(struct ibv_cq *cq, int room, struct ibv_wc *wc);
void cq_install_reader(struct ibv_cq_ex *cq);

/* post.c */
int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int post_receive(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int post_shared_receive(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int post_bind(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind);

/* builder.c */
int builder_check(const struct ibv_qp_init_attr_ex *attr);
int builder_create(struct qp *qp, const struct ibv_qp_cap *cap);
