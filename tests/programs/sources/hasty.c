/* Exits while its other threads are sending to a multicast group. */
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>

enum { THREADS = 8 };

static struct ibv_pd *pd;
static sem_t sent;

static void *send_for_ever(void *unused)
{
	struct ibv_cq *cq = ibv_create_cq(pd->context, 4, NULL, NULL, 0);
	struct ibv_qp *qp = ibv_create_qp(
		pd, &(struct ibv_qp_init_attr){
			    .send_cq = cq, .recv_cq = cq, .cap = {4, 1, 1, 1}, .qp_type = IBV_QPT_UD});
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1};
	ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
	attr.qp_state = IBV_QPS_RTR;
	ibv_modify_qp(qp, &attr, IBV_QP_STATE);
	attr.qp_state = IBV_QPS_RTS;
	ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN);
	struct ibv_ah_attr path = {.is_global = 1, .port_num = 1};
	inet_pton(AF_INET6, "::ffff:239.1.2.3", &path.grh.dgid);
	struct ibv_send_wr *bad, request = {.opcode = IBV_WR_SEND,
					    .send_flags = IBV_SEND_SIGNALED,
					    .wr.ud = {ibv_create_ah(pd, &path), 0xffffff}};
	for (int round = 0; !ibv_post_send(qp, &request, &bad); round++) {
		while (!ibv_poll_cq(cq, 1, &(struct ibv_wc){0}))
			continue;
		if (round == 20)
			sem_post(&sent);
	}
	exit(1);
	return unused;
}

int main(void)
{
	pd = ibv_alloc_pd(ibv_open_device(*ibv_get_device_list(NULL)));
	sem_init(&sent, 0, 0);
	for (int i = 0; i < THREADS; i++)
		pthread_create(&(pthread_t){0}, NULL, send_for_ever, NULL);
	for (int i = 0; i < THREADS; i++)
		sem_wait(&sent);
}
