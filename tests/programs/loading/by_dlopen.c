/* Loads libibverbs by name, as NCCL does, and writes to itself through it. */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>

static void *library;

static void require(int condition, const char *what)
{
	if (!condition) {
		fprintf(stderr, "failed: %s\n", what);
		exit(1);
	}
}

static void *find(const char *name, const char *version)
{
	void *symbol = dlvsym(library, name, version);

	require(symbol != NULL, name);
	return symbol;
}

#define VERB(name, version) ((__typeof__(&(name)))find(#name, "IBVERBS_" version))

static void connect_to_itself(struct ibv_qp *qp)
{
	const int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
				IBV_QP_MAX_QP_RD_ATOMIC,
	};
	struct ibv_qp_attr attr = {.port_num = 1,
				   .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
				   .path_mtu = IBV_MTU_1024,
				   .dest_qp_num = qp->qp_num,
				   .ah_attr.port_num = 1};

	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		require(!VERB(ibv_modify_qp, "1.1")(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]),
			"modify");
}

static void write_to_itself(struct ibv_pd *pd, struct ibv_cq *cq)
{
	static char text[2][16] = {"written"};
	struct ibv_qp_init_attr init = {.send_cq = cq,
					.recv_cq = cq,
					.cap = {1, 1, 1, 1, 0},
					.qp_type = IBV_QPT_RC,
					.sq_sig_all = 1};
	struct ibv_qp *qp = VERB(ibv_create_qp, "1.1")(pd, &init);
	struct ibv_mr *mr = VERB(ibv_reg_mr_iova2, "1.8")(
		pd, text, sizeof(text), 0, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	require(qp && mr, "create");
	connect_to_itself(qp);

	struct ibv_sge sge = {0, sizeof(text[0]), mr->lkey};
	struct ibv_send_wr *bad, wr = {.sg_list = &sge,
				       .num_sge = 1,
				       .opcode = IBV_WR_RDMA_WRITE,
				       .wr.rdma = {sizeof(text[0]), mr->rkey}};
	struct ibv_wc wc = {.status = IBV_WC_GENERAL_ERR};
	require(!ibv_post_send(qp, &wr, &bad), "post");
	while (!ibv_poll_cq(cq, 1, &wc))
		;
	printf("%s: %s, %s\n", VERB(ibv_get_device_name, "1.1")(pd->context->device), text[1],
	       VERB(ibv_wc_status_str, "1.1")(wc.status));
}

int main(int argc, char **argv)
{
	require(argc == 2 && (library = dlopen(argv[1], RTLD_NOW)), "dlopen");

	struct ibv_device **devices = VERB(ibv_get_device_list, "1.1")(NULL);
	require(devices && devices[0], "list");

	struct ibv_context *context = VERB(ibv_open_device, "1.1")(devices[0]);
	require(context != NULL, "open");
	VERB(ibv_free_device_list, "1.1")(devices);
	write_to_itself(VERB(ibv_alloc_pd, "1.1")(context),
			VERB(ibv_create_cq, "1.1")(context, 1, NULL, NULL, 0));
	require(!VERB(ibv_close_device, "1.1")(context), "close");
	return dlclose(library);
}
