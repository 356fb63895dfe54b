/* What librdmacm borrows from libibverbs: reading sysfs, and converting the kernel's structures. */
#include "verbs/core/objects.h"

#include <fcntl.h>
#include <infiniband/sa.h>
#include <limits.h>
#include <rdma/ib_user_sa.h>
#include <rdma/ib_user_verbs.h>
#include <stdio.h>
#include <unistd.h>

EXPORT const char *ibv_get_sysfs_path(void)
{
	return "/sys";
}

/* Gives the length of the text, less its final newline, or -1. */
EXPORT int ibv_read_sysfs_file(const char *directory, const char *file, char *text, size_t size)
{
	char path[PATH_MAX];

	if (snprintf(path, sizeof(path), "%s/%s", directory, file) >= (int)sizeof(path)) {
		errno = ENAMETOOLONG;
		return -1;
	}

	int fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return -1;

	ssize_t length = read(fd, text, size);
	close(fd);
	if (length > 0 && text[length - 1] == '\n')
		length--;
	if (length < 0 || (size_t)length == size)
		return -1;
	text[length] = '\0';
	return (int)length;
}

EXPORT void ibv_copy_ah_attr_from_kern(struct ibv_ah_attr *to, const struct ib_uverbs_ah_attr *from)
{
	*to = (struct ibv_ah_attr){
		.grh.flow_label = from->grh.flow_label,
		.grh.sgid_index = from->grh.sgid_index,
		.grh.hop_limit = from->grh.hop_limit,
		.grh.traffic_class = from->grh.traffic_class,
		.dlid = from->dlid,
		.sl = from->sl,
		.src_path_bits = from->src_path_bits,
		.static_rate = from->static_rate,
		.is_global = from->is_global,
		.port_num = from->port_num,
	};
	memcpy(to->grh.dgid.raw, from->grh.dgid, sizeof(to->grh.dgid));
}

/* The state stays as the caller set it. */
EXPORT void ibv_copy_qp_attr_from_kern(struct ibv_qp_attr *to, const struct ib_uverbs_qp_attr *from)
{
	struct ibv_qp_attr attr = {
		.qp_state = to->qp_state,
		.cur_qp_state = from->cur_qp_state,
		.path_mtu = from->path_mtu,
		.path_mig_state = from->path_mig_state,
		.qkey = from->qkey,
		.rq_psn = from->rq_psn,
		.sq_psn = from->sq_psn,
		.dest_qp_num = from->dest_qp_num,
		.qp_access_flags = from->qp_access_flags,
		.cap = {from->max_send_wr, from->max_recv_wr, from->max_send_sge, from->max_recv_sge,
			from->max_inline_data},
		.pkey_index = from->pkey_index,
		.alt_pkey_index = from->alt_pkey_index,
		.en_sqd_async_notify = from->en_sqd_async_notify,
		.sq_draining = from->sq_draining,
		.max_rd_atomic = from->max_rd_atomic,
		.max_dest_rd_atomic = from->max_dest_rd_atomic,
		.min_rnr_timer = from->min_rnr_timer,
		.port_num = from->port_num,
		.timeout = from->timeout,
		.retry_cnt = from->retry_cnt,
		.rnr_retry = from->rnr_retry,
		.alt_port_num = from->alt_port_num,
		.alt_timeout = from->alt_timeout,
	};

	ibv_copy_ah_attr_from_kern(&attr.ah_attr, &from->ah_attr);
	ibv_copy_ah_attr_from_kern(&attr.alt_ah_attr, &from->alt_ah_attr);
	*to = attr;
}

/* The two forms of a path record name their members alike. */
#define COPY_PATH_RECORD(to, from)                                                   \
	do {                                                                         \
		memcpy(&(to)->dgid, &(from)->dgid, sizeof((to)->dgid));              \
		memcpy(&(to)->sgid, &(from)->sgid, sizeof((to)->sgid));              \
		(to)->dlid = (from)->dlid;                                           \
		(to)->slid = (from)->slid;                                           \
		(to)->raw_traffic = (from)->raw_traffic != 0;                        \
		(to)->flow_label = (from)->flow_label;                               \
		(to)->hop_limit = (from)->hop_limit;                                 \
		(to)->traffic_class = (from)->traffic_class;                         \
		(to)->reversible = (from)->reversible != 0;                          \
		(to)->numb_path = (from)->numb_path;                                 \
		(to)->pkey = (from)->pkey;                                           \
		(to)->sl = (from)->sl;                                               \
		(to)->mtu_selector = (from)->mtu_selector;                           \
		(to)->mtu = (uint8_t)(from)->mtu;                                    \
		(to)->rate_selector = (from)->rate_selector;                         \
		(to)->rate = (from)->rate;                                           \
		(to)->packet_life_time_selector = (from)->packet_life_time_selector; \
		(to)->packet_life_time = (from)->packet_life_time;                   \
		(to)->preference = (from)->preference;                               \
	} while (0)

EXPORT void ibv_copy_path_rec_from_kern(struct ibv_sa_path_rec *to, const struct ib_user_path_rec *from)
{
	COPY_PATH_RECORD(to, from);
}

EXPORT void ibv_copy_path_rec_to_kern(struct ib_user_path_rec *to, const struct ibv_sa_path_rec *from)
{
	COPY_PATH_RECORD(to, from);
}
