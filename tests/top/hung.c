/* A verbs program that hangs in several ways at once. It prints "ROLE NUMBER" for each queue pair
 * that matters, and then "hung". Its arguments are a count of further, idle ones, a process name, and
 * any word to add some that share receives. */
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition))

enum { PORT = 1, DEPTH = 4, ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static union ibv_gid gid;
static char memory[64];

static void fail(const char *what)
{
	perror(what);
	exit(1);
}

static struct ibv_qp *make(const char *role)
{
	struct ibv_qp_init_attr shape = {
		.send_cq = cq, .recv_cq = cq, .cap = {DEPTH, DEPTH, 1, 1}, .qp_type = IBV_QPT_RC};
	struct ibv_qp_attr init = {
		.qp_state = IBV_QPS_INIT, .port_num = PORT, .qp_access_flags = ACCESS};
	struct ibv_qp *qp = ibv_create_qp(pd, &shape);

	CHECK(qp &&
	      !ibv_modify_qp(qp, &init,
			     IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	if (role)
		printf("%s %u\n", role, qp->qp_num);
	return qp;
}

static void aim(struct ibv_qp *qp, const struct ibv_qp *peer)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_RTR,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer->qp_num,
		.ah_attr = {.is_global = 1, .grh = {.dgid = gid, .hop_limit = 1}, .port_num = PORT},
		.retry_cnt = 7,
		.rnr_retry = 7,
	};

	CHECK(!ibv_modify_qp(qp, &attr,
			     IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(qp, &attr,
			     IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				     IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static struct ibv_qp *make_pair(const char *role, const char *peer_role)
{
	struct ibv_qp *qp = make(role), *peer = make(peer_role);

	aim(qp, peer);
	aim(peer, qp);
	return qp;
}

static void post(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t key)
{
	struct ibv_sge piece = {(uintptr_t)memory, 8, mr->lkey};
	struct ibv_send_wr *bad, request = {.sg_list = &piece,
					    .num_sge = 1,
					    .opcode = opcode,
					    .wr.rdma = {(uintptr_t)memory + 8, key}};

	CHECK(!ibv_post_send(qp, &request, &bad));
}

/* With three receives posted. */
static struct ibv_srq *make_shared_queue(struct ibv_xrcd *xrcd)
{
	struct ibv_srq_init_attr_ex shape = {
		.attr = {.max_wr = DEPTH, .max_sge = 1},
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
			     (xrcd ? IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ : 0),
		.srq_type = xrcd ? IBV_SRQT_XRC : IBV_SRQT_BASIC,
		.pd = pd,
		.xrcd = xrcd,
		.cq = xrcd ? cq : NULL,
	};
	struct ibv_srq *srq = ibv_create_srq_ex(pd->context, &shape);
	struct ibv_recv_wr *bad, receive = {0};

	for (int i = 0; i < 3; i++)
		CHECK(srq && !ibv_post_srq_recv(srq, &receive, &bad));
	return srq;
}

static void make_sharers(void)
{
	struct ibv_xrcd_init_attr domain = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1,
					    O_CREAT};
	struct ibv_qp_init_attr plain = {
		.send_cq = cq, .recv_cq = cq, .srq = make_shared_queue(NULL), .qp_type = IBV_QPT_RC};
	struct ibv_qp_init_attr_ex xrc = {.qp_type = IBV_QPT_XRC_RECV,
					  .comp_mask = IBV_QP_INIT_ATTR_XRCD,
					  .xrcd = ibv_open_xrcd(pd->context, &domain)};
	struct ibv_qp *sharer = ibv_create_qp(pd, &plain),
		      *receiver = ibv_create_qp_ex(pd->context, &xrc);

	CHECK(sharer && receiver);
	make_shared_queue(xrc.xrcd);
	make_shared_queue(xrc.xrcd);
	printf("sharer %u\nxrc %u\n", sharer->qp_num, receiver->qp_num);
}

static void open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;

	CHECK(context && !ibv_query_gid(context, PORT, 0, &gid));
	CHECK((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 64, NULL, NULL, 0)));
	CHECK((mr = ibv_reg_mr(pd, memory, sizeof(memory), ACCESS)));
}

int main(int argc, char **argv)
{
	struct ibv_qp *qp;

	open_device();
	for (long idle = argc > 1 ? strtol(argv[1], NULL, 10) : 0; idle > 0; idle--)
		make(NULL);
	if (argc > 2)
		prctl(PR_SET_NAME, argv[2]);
	if (argc > 3)
		make_sharers();

	post(make_pair("sender", "receiver"), IBV_WR_SEND, 0);
	post(make_pair("bad-key", NULL), IBV_WR_RDMA_WRITE, ~mr->rkey);

	qp = make_pair("unsignalled", "target");
	for (int i = 0; i < DEPTH; i++)
		post(qp, IBV_WR_RDMA_WRITE, mr->rkey);

	qp = make("early");
	aim(qp, make("late"));
	post(qp, IBV_WR_SEND, 0);

	puts("hung");
	fflush(stdout);
	pause();
}
