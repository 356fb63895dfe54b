/* Under the check setting the latest destroyed objects are kept, so that a use of one is a finding
 * and not a crash. */
#include "base/checker.h"
#include "verbs/core/objects.h"

#include <stdio.h>
#include <stdlib.h>

enum { KEPT_OBJECTS = 4096 };

static int report_use(const char *verb)
{
	char text[128];

	snprintf(text, sizeof(text), "%s is given an object that has been destroyed", verb);
	checker->found(true, "destroyed", text);
	return errno = EINVAL;
}

int check_alive(const char *verb, const struct object *object)
{
	return checker && object->destroyed ? report_use(verb) : 0;
}

static int refuse_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	(void)qp;
	if (bad)
		*bad = wr;
	return report_use("ibv_post_send");
}

static int refuse_receive(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	if (bad)
		*bad = wr;
	return report_use(qp ? "ibv_post_recv" : "ibv_post_srq_recv");
}

static int refuse_shared_receive(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	(void)srq;
	return refuse_receive(NULL, wr, bad);
}

static int refuse_poll(struct ibv_cq *cq, int room, struct ibv_wc *wc)
{
	(void)cq, (void)room, (void)wc;
	return -report_use("ibv_poll_cq");
}

static int refuse_arm(struct ibv_cq *cq, int solicited_only)
{
	(void)cq, (void)solicited_only;
	return report_use("ibv_req_notify_cq");
}

struct ibv_context destroyed_context = {.ops = {
						.post_send = refuse_send,
						.post_recv = refuse_receive,
						.post_srq_recv = refuse_shared_receive,
						.poll_cq = refuse_poll,
						.req_notify_cq = refuse_arm,
					}};

void object_free(struct object *object, void *memory)
{
	static void *_Atomic kept[KEPT_OBJECTS];
	static atomic_uint next;

	object->destroyed = true;
	free(checker ? atomic_exchange(&kept[next++ % KEPT_OBJECTS], memory) : memory);
}
