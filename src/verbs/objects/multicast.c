/* Multicast groups. A queue pair's are remembered so that a closing context can leave them. */
#include "base/log.h"
#include "base/mutex.h"
#include "base/settings.h"
#include "verbs/objects/calls.h"

#include <stdlib.h>

struct group {
	struct list link;
	roi_gid gid;
};

static roi_gid own_gid(const union ibv_gid *gid)
{
	roi_gid own;

	memcpy(own.raw, gid->raw, sizeof(own));
	return own;
}

static void forget_locked(struct qp *qp, const roi_gid *gid)
{
	ASSERT_LOCKED(&face_lock);
	LIST_EACH(node, &qp->groups) {
		struct group *group = CONTAINER_OF(node, struct group, link);

		if (!memcmp(&group->gid, gid, sizeof(*gid))) {
			list_remove(node);
			free(group);
		}
	}
}

EXPORT int ibv_attach_mcast(struct ibv_qp *ibv, const union ibv_gid *gid, uint16_t lid)
{
	struct qp *qp = FACE(qp, ibv);
	struct group *group = face_allocate(__func__, sizeof(*group));

	(void)lid;
	if (!group)
		return errno;
	group->gid = own_gid(gid);
	/* Other missing features are refused quietly, since programs probe for them. */
	if (settings_want_tls())
		log_warn("%s: there is no multicast under TLS, which cannot protect it", __func__);
	if (face_result(__func__, roi_multicast_attach(qp->handle, &group->gid))) {
		face_discard(group);
		return errno;
	}
	pthread_mutex_lock(&face_lock);
	forget_locked(qp, &group->gid);
	list_append(&qp->groups, &group->link);
	pthread_mutex_unlock(&face_lock);
	return 0;
}

static roi_status leave(struct qp *qp, roi_gid gid)
{
	roi_status status = roi_multicast_detach(qp->handle, &gid);

	if (status != ROI_FORKED) {
		pthread_mutex_lock(&face_lock);
		forget_locked(qp, &gid);
		pthread_mutex_unlock(&face_lock);
	}
	return status;
}

EXPORT int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	roi_status status = leave(FACE(qp, qp), own_gid(gid));

	(void)lid;
	return face_result(__func__, status == ROI_NOT_FOUND ? ROI_INVALID : status);
}

void multicast_leave_all(struct qp *qp)
{
	while (!list_is_empty(&qp->groups))
		leave(qp, CONTAINER_OF(qp->groups.next, struct group, link)->gid);
}
