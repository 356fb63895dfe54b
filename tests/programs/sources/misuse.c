/* Misuse of verbs: `misuse CASE faulty` commits one fault, and `misuse CASE correct` is its twin.
 * Two queue pairs of one process talk to each other. Tests find lines by the marks in comments. */
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d\n", __LINE__), exit(3)))

enum { SIZE = 4096, DEPTH = 8, LOCAL = IBV_ACCESS_LOCAL_WRITE };
enum { WRITABLE = LOCAL | IBV_ACCESS_REMOTE_WRITE, READABLE = LOCAL | IBV_ACCESS_REMOTE_READ };
enum { TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS };

static bool faulty;
static uint8_t read_depth = 1;
static struct ibv_context *device;
static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;
static struct ibv_cq *a_cq, *b_cq;
static struct ibv_qp *a, *b;
static struct ibv_mr *from, *to;
static char source[SIZE], sink[SIZE];

static struct ibv_qp *make_qp(struct ibv_cq *cq, uint32_t sge, uint32_t inline_size)
{
	struct ibv_qp_init_attr attr = {.send_cq = cq,
					.recv_cq = cq,
					.cap = {DEPTH, DEPTH, sge, 1, inline_size},
					.qp_type = IBV_QPT_RC};
	struct ibv_qp *qp = ibv_create_qp(pd, &attr);

	MUST(qp);
	return qp;
}

static int modify(struct ibv_qp *qp, enum ibv_qp_state state, int mask, uint32_t peer)
{
	struct ibv_qp_attr attr = {.qp_state = state,
				   .port_num = 1,
				   .qp_access_flags = WRITABLE | READABLE,
				   .path_mtu = IBV_MTU_1024,
				   .dest_qp_num = peer,
				   .ah_attr = {.is_global = 1, .port_num = 1, .grh.hop_limit = 1},
				   .max_rd_atomic = read_depth,
				   .max_dest_rd_atomic = 1,
				   .timeout = 14,
				   .retry_cnt = 7,
				   .rnr_retry = 7};

	MUST(!ibv_query_gid(device, 1, 0, &attr.ah_attr.grh.dgid));
	return ibv_modify_qp(qp, &attr, mask);
}

static void connect_to(struct ibv_qp *qp, const struct ibv_qp *peer)
{
	MUST(!modify(qp, IBV_QPS_INIT, TO_INIT, 0));
	MUST(!modify(qp, IBV_QPS_RTR,
		     IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		     peer->qp_num));
	MUST(!modify(qp, IBV_QPS_RTS,
		     IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			     IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
		     0));
}

static struct ibv_mr *enrol(void *memory, size_t length, int access)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, length, access);

	MUST(mr);
	return mr;
}

static int post(enum ibv_wr_opcode opcode, const struct ibv_mr *local, const struct ibv_mr *remote,
		size_t offset, unsigned flags)
{
	struct ibv_sge sge = {(uintptr_t)local->addr, 64, local->lkey};
	struct ibv_send_wr *bad, wr = {.wr_id = 7,
				       .sg_list = &sge,
				       .num_sge = 1,
				       .opcode = opcode,
				       .send_flags = flags,
				       .wr.rdma = {(uintptr_t)remote->addr + offset, remote->rkey}};

	return ibv_post_send(a, &wr, &bad);
}

#define SEND(local) MUST(!post(IBV_WR_SEND, local, to, 0, IBV_SEND_SIGNALED))
#define WRITE(remote, offset) MUST(!post(IBV_WR_RDMA_WRITE, from, remote, offset, IBV_SEND_SIGNALED))

static void receive(struct ibv_qp *qp, const struct ibv_mr *mr, uint32_t length)
{
	struct ibv_sge sge = {(uintptr_t)mr->addr, length, mr->lkey};
	struct ibv_recv_wr *bad, wr = {.wr_id = 9, .sg_list = &sge, .num_sge = 1};

	MUST(!ibv_post_recv(qp, &wr, &bad));
}

static bool completes(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		usleep(100);
	return count == 1 && wc.status == IBV_WC_SUCCESS;
}

static void past_the_end(void)
{
	struct ibv_mr *target = enrol(sink, SIZE, WRITABLE); /* bounds registered */

	WRITE(target, SIZE - (faulty ? 40 : 64)); /* bounds posted */
	MUST(completes(a_cq) != faulty && !ibv_dereg_mr(target));
}

static void missing_right(void)
{
	struct ibv_mr *target = enrol(sink, SIZE, faulty ? READABLE : WRITABLE);

	WRITE(target, 0);
	MUST(completes(a_cq) != faulty && !ibv_dereg_mr(target));
}

static void dead_remote_key(void)
{
	struct ibv_mr *target = enrol(sink, SIZE, WRITABLE), copy = *target;

	MUST(!faulty || !ibv_dereg_mr(target)); /* remote deregistered */
	WRITE(&copy, 0);
	MUST(completes(a_cq) != faulty && (faulty || !ibv_dereg_mr(target)));
}

/* The request at fault is the second of three with one id. */
static void dead_local_key(void)
{
	struct ibv_mr *local = enrol(source, SIZE, 0), copy = *local;

	for (int i = 0; i < 3; i++)
		receive(b, to, SIZE);
	MUST(!faulty || !ibv_dereg_mr(local)); /* local deregistered */
	MUST(!post(IBV_WR_SEND, from, to, 0, 0));
	MUST(!post(IBV_WR_SEND, &copy, to, 0, 0)); /* local posted */
	SEND(from);
	MUST(completes(a_cq) != faulty && (faulty || !ibv_dereg_mr(local)));
}

static void short_receive(void)
{
	receive(b, to, faulty ? 16 : 64); /* short posted */
	SEND(from);
	MUST(completes(b_cq) != faulty && completes(a_cq) != faulty);
}

/* Without a poll, at which the checker would look. */
static void await_byte(int at)
{
	while (((volatile char *)sink)[at] != source[at])
		usleep(100);
}

static void changed_buffer(void)
{
	for (int round = 0; round < 5; round++) {
		source[63]++;
		receive(b, to, SIZE);
		SEND(from); /* changed posted */
		await_byte(63);
		source[63] += faulty;
		MUST(completes(a_cq) && completes(b_cq));
	}
}

/* Once a message has come in, an unsignalled Send may well have been answered. */
static void reused_buffer(void)
{
	source[0]++;
	receive(b, to, SIZE);
	MUST(!post(IBV_WR_SEND, from, to, 0, 0));
	await_byte(0);
	source[0] += faulty;
	MUST(completes(b_cq));
	source[0]++;
	receive(b, to, SIZE);
	SEND(from);
	MUST(completes(a_cq) && completes(b_cq));
}

/* The state holds the Send back. The change is undone by the time that anything is polled. */
static void changed_before_sending(void)
{
	source[0] = 1;
	receive(b, to, SIZE);
	MUST(!modify(a, IBV_QPS_SQD, IBV_QP_STATE, 0));
	MUST(!post(IBV_WR_SEND, from, to, 0, 0)); /* unsent posted */
	source[0] += faulty;
	MUST(!modify(a, IBV_QPS_RTS, IBV_QP_STATE, 0));
	await_byte(0);
	source[0] = 1;
	MUST(completes(b_cq));
}

/* A fence lets a Send carry what a Read has fetched. */
static void forwarded(void)
{
	struct ibv_mr *remote = enrol(source, SIZE, READABLE), *relay = enrol(sink + 64, 64, LOCAL);

	source[0] = 1;
	MUST(!post(IBV_WR_SEND, from, to, 0, 0));
	MUST(!post(IBV_WR_RDMA_READ, relay, remote, 0, IBV_SEND_SIGNALED));
	MUST(!post(IBV_WR_SEND, relay, to, 0, IBV_SEND_SIGNALED | IBV_SEND_FENCE));
	receive(b, to, 64);
	MUST(completes(a_cq));
	receive(b, to, 64);
	MUST(completes(a_cq) && !ibv_dereg_mr(remote) && !ibv_dereg_mr(relay));
}

static void freed_in_flight(void)
{
	char *block = calloc(1, 256);
	struct ibv_mr *mr = enrol(block, 256, 0);

	receive(b, to, SIZE);
	SEND(mr);
	if (faulty)
		free(block); /* flight freed */
	MUST(completes(a_cq) && !ibv_dereg_mr(mr));
	if (!faulty)
		free(block);
}

static void freed_while_registered(void)
{
	char *block = calloc(1, 256);
	struct ibv_mr *mr = enrol(block, 256, WRITABLE);

	MUST(faulty || !ibv_dereg_mr(mr));
	free(block); /* idle freed */
	MUST(!faulty || !ibv_dereg_mr(mr));
}

static void grown_while_registered(void)
{
	char *block = calloc(1, 256);
	struct ibv_mr *mr = enrol(block, 256, WRITABLE);
	char *grown = realloc(block, faulty ? SIZE : 256); /* grown freed */

	MUST(grown && !ibv_dereg_mr(mr));
	free(grown);
}

static void deregistered_in_flight(void)
{
	struct ibv_mr *mr = enrol(source, SIZE, 0);

	SEND(mr);
	MUST(!faulty || !ibv_dereg_mr(mr));
	if (faulty)
		return;
	receive(b, to, SIZE);
	MUST(completes(a_cq) && !ibv_dereg_mr(mr));
}

static void remapped(void)
{
	int rights = PROT_READ | PROT_WRITE, kind = MAP_PRIVATE | MAP_ANONYMOUS;
	void *page = mmap(NULL, SIZE, rights, kind, -1, 0);

	receive(b, to, SIZE);
	SEND(from);
	MUST(completes(a_cq));

	struct ibv_mr *mr = enrol(page, SIZE, 0);

	MUST(faulty || !ibv_dereg_mr(mr));
	MUST(!munmap(page, SIZE)); /* page unmapped */
	MUST(mmap(page, SIZE, rights, kind | MAP_FIXED_NOREPLACE, -1, 0) == page);
	if (!faulty)
		mr = enrol(page, SIZE, 0);
	receive(b, to, SIZE);
	SEND(mr);
	MUST(completes(a_cq) != faulty && !ibv_dereg_mr(mr));
}

static void never_signalled(void)
{
	struct ibv_mr *target = enrol(sink, SIZE, WRITABLE);

	for (int i = 1; i <= DEPTH; i++)
		MUST(!post(IBV_WR_RDMA_WRITE, from, target, 0,
			   !faulty && i == DEPTH ? IBV_SEND_SIGNALED : 0));
	/* A full queue alone is no fault. */
	int error = post(IBV_WR_RDMA_WRITE, from, target, 0, 0); /* full posted */

	MUST(faulty ? error == ENOMEM : completes(a_cq));
	MUST(!modify(a, IBV_QPS_RESET, IBV_QP_STATE, 0) && !modify(b, IBV_QPS_RESET, IBV_QP_STATE, 0));
	MUST(!ibv_dereg_mr(target));
}

static void small_cq(void)
{
	struct ibv_cq *cq = ibv_create_cq(device, faulty ? 2 : 4, NULL, NULL, 0); /* small created */
	struct ibv_qp *qp = make_qp(cq, 1, 0);

	MUST(!modify(qp, IBV_QPS_INIT, TO_INIT, 0));
	for (int i = 0; i < 4; i++)
		receive(qp, to, SIZE);
	MUST(!modify(qp, IBV_QPS_ERR, IBV_QP_STATE, 0));
	MUST(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq));
}

static void missing_attribute(void)
{
	struct ibv_qp *qp = make_qp(a_cq, 1, 0);

	modify(qp, IBV_QPS_INIT, faulty ? TO_INIT & ~IBV_QP_PORT : TO_INIT, 0); /* attribute called */
	MUST(!ibv_destroy_qp(qp));
}

static void illegal_state(void)
{
	modify(a, faulty ? IBV_QPS_INIT : IBV_QPS_RESET, IBV_QP_STATE, 0);
}

static void post_too_early(void)
{
	MUST(!modify(a, faulty ? IBV_QPS_RESET : IBV_QPS_RTS, IBV_QP_STATE, 0));
	receive(b, to, SIZE);
	MUST(post(IBV_WR_SEND, from, to, 0, IBV_SEND_SIGNALED) || completes(a_cq));
}

static void busy_domain(void)
{
	MUST(!faulty || ibv_dealloc_pd(pd) == EBUSY);
}

/* The faulty one hangs when it destroys the queue. */
static void completion_event(void)
{
	struct ibv_cq *cq;
	void *context;

	MUST(!ibv_req_notify_cq(a_cq, 0));
	receive(b, to, SIZE);
	SEND(from);
	MUST(!ibv_get_cq_event(channel, &cq, &context) && completes(cq));
	if (!faulty)
		ibv_ack_cq_events(cq, 1);
}

static void async_event(void)
{
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
	struct ibv_async_event event;

	MUST(!ibv_modify_qp(a, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	MUST(!ibv_get_async_event(device, &event) && event.element.qp == a);
	if (!faulty)
		ibv_ack_async_event(&event);
}

static void cm_event(void)
{
	struct sockaddr_in self = {AF_INET, htons(7471), {htonl(INADDR_LOOPBACK)}, {0}};
	struct rdma_event_channel *events = rdma_create_event_channel();
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	MUST(events && !rdma_create_id(events, &id, NULL, RDMA_PS_TCP));
	MUST(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&self, 5000));
	MUST(!rdma_get_cm_event(events, &event)); /* event taken */
	MUST((faulty || !rdma_ack_cm_event(event)) && !rdma_destroy_id(id));
	rdma_destroy_event_channel(events);
}

/* The faulty one hangs. */
static void no_receive(void)
{
	SEND(from); /* starved posted */
	if (!faulty)
		receive(b, to, SIZE);
	MUST(completes(a_cq));
}

/* A child does not answer for its parent's objects. */
static void leak(void)
{
	struct ibv_mr *mr = enrol(source, SIZE, 0); /* leak created */
	int status;

	if (!fork())
		exit(0);
	MUST(wait(&status) > 0 && status == 0);
	if (faulty)
		exit(0);
	MUST(!ibv_dereg_mr(mr));
}

static void leak_at_close(void)
{
	MUST(faulty ? ibv_alloc_pd(device) : pd);
}

static void large_inline(void)
{
	MUST(!ibv_destroy_qp(make_qp(a_cq, 1, faulty ? 512 : 64)));
}

static void many_entries(void)
{
	MUST(!ibv_destroy_qp(make_qp(a_cq, faulty ? 20 : 4, 0)));
}

static void no_gid(void)
{
	struct ibv_ah_attr path = {.dlid = 1, .port_num = 1, .is_global = !faulty};

	MUST(!ibv_query_gid(device, 1, 0, &path.grh.dgid));
	struct ibv_ah *ah = ibv_create_ah(pd, &path);
	MUST(ah && !ibv_destroy_ah(ah));
}

static void no_read_depth(void)
{
	struct ibv_mr *target = enrol(source, SIZE, READABLE);

	read_depth = !faulty;
	MUST(!modify(a, IBV_QPS_RESET, IBV_QP_STATE, 0) && !modify(b, IBV_QPS_RESET, IBV_QP_STATE, 0));
	connect_to(a, b);
	connect_to(b, a);
	MUST(!post(IBV_WR_RDMA_READ, to, target, 0, IBV_SEND_SIGNALED));
	MUST(completes(a_cq) && !ibv_dereg_mr(target));
}

static void wrong_port(void)
{
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = !faulty};
	struct ibv_qp *qp = make_qp(a_cq, 1, 0);

	MUST(!ibv_modify_qp(qp, &attr, TO_INIT) != faulty && !ibv_destroy_qp(qp));
}

static void used_after_destruction(void)
{
	struct ibv_mr *mr = enrol(source, SIZE, 0);
	struct ibv_qp *qp = make_qp(a_cq, 1, 0);
	struct ibv_recv_wr *bad, wr = {0};

	MUST(!ibv_dereg_mr(mr) && !ibv_destroy_qp(qp));
	MUST(!faulty || ibv_dereg_mr(mr) == EINVAL); /* twice called */
	MUST(!faulty || ibv_post_recv(qp, &wr, &bad) == EINVAL);
}

static void busy_channel(void)
{
	MUST(!faulty || ibv_destroy_comp_channel(channel) == EBUSY);
}

static void missing_queue(void)
{
	struct ibv_qp_init_attr attr = {.send_cq = a_cq, .qp_type = IBV_QPT_RC};

	MUST(!faulty || !ibv_create_qp(pd, &attr));
}

static void private_data(void)
{
	struct sockaddr_in self = {AF_INET, htons(7471), {htonl(INADDR_LOOPBACK)}, {0}};
	struct rdma_conn_param param = {.private_data = source, .private_data_len = faulty ? 200 : 56};
	struct rdma_cm_id *id;

	MUST(!rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
	MUST(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&self, 5000));
	MUST(!rdma_resolve_route(id, 5000));
	MUST(rdma_connect(id, &param) && !rdma_destroy_id(id));
}

static void set_up(bool connected)
{
	struct ibv_device **list = ibv_get_device_list(NULL);

	MUST(list && (device = ibv_open_device(list[0])) && (pd = ibv_alloc_pd(device)));
	ibv_free_device_list(list);
	MUST((channel = ibv_create_comp_channel(device)));
	MUST((a_cq = ibv_create_cq(device, 2 * DEPTH, NULL, channel, 0)));
	MUST((b_cq = ibv_create_cq(device, 2 * DEPTH, NULL, NULL, 0)));
	from = enrol(source, SIZE, 0);
	to = enrol(sink, SIZE, LOCAL);
	a = make_qp(a_cq, 1, 0);
	b = make_qp(b_cq, 1, 0);
	if (connected) {
		connect_to(a, b);
		connect_to(b, a);
	}
}

static void tear_down(void)
{
	MUST(!ibv_destroy_qp(a) && !ibv_destroy_qp(b));
	MUST(!ibv_destroy_cq(a_cq) && !ibv_destroy_cq(b_cq) && !ibv_destroy_comp_channel(channel));
	MUST(!ibv_dereg_mr(from) && !ibv_dereg_mr(to) && !ibv_dealloc_pd(pd));
	MUST(!ibv_close_device(device));
}

/* clang-format off */
#define CASE(name) {#name, name}
static const struct {
	const char *name;
	void (*run)(void);
} cases[] = {
	CASE(past_the_end), CASE(missing_right), CASE(dead_remote_key), CASE(dead_local_key),
	CASE(short_receive), CASE(changed_buffer), CASE(reused_buffer), CASE(freed_in_flight),
	CASE(freed_while_registered), CASE(deregistered_in_flight), CASE(remapped),
	CASE(never_signalled), CASE(small_cq), CASE(missing_attribute), CASE(illegal_state),
	CASE(post_too_early), CASE(busy_domain), CASE(completion_event), CASE(async_event),
	CASE(no_receive), CASE(leak), CASE(leak_at_close), CASE(large_inline), CASE(many_entries),
	CASE(private_data), CASE(grown_while_registered), CASE(cm_event), CASE(no_gid),
	CASE(no_read_depth), CASE(wrong_port), CASE(used_after_destruction), CASE(busy_channel),
	CASE(missing_queue), CASE(changed_before_sending), CASE(forwarded),
};
/* clang-format on */

int main(int count, char **arguments)
{
	size_t chosen = 0;

	MUST(count == 3);
	faulty = !strcmp(arguments[2], "faulty");
	while (strcmp(cases[chosen].name, arguments[1]) != 0)
		MUST(++chosen < sizeof(cases) / sizeof(cases[0]));
	set_up(cases[chosen].run != private_data);
	cases[chosen].run();
	tear_down();
	puts("done");
	return 0;
}
