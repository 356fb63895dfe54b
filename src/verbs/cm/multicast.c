/* Multicast groups. A join only names the group: librdmacm then attaches the queue pair to it. */
#include "verbs/cm/internal.h"

#include <stdlib.h>

static struct handles groups;

void cm_groups_after_fork(void)
{
	groups = (struct handles){0};
}

static void drop(struct cm_group *group)
{
	LIST_EACH(node, &group->id->events) {
		struct cm_event *event = CONTAINER_OF(node, struct cm_event, in_id);

		if (event->group == group)
			cm_event_discard(event);
	}
	handles_remove(&groups, group->handle);
	list_remove(&group->in_id);
	free(group);
}

void cm_groups_drop(struct cm_id *id)
{
	LIST_EACH(node, &id->groups)
		drop(CONTAINER_OF(node, struct cm_group, in_id));
}

static struct cm_group *new_group(struct cm_id *id)
{
	struct cm_group *group = calloc(1, sizeof(*group));

	if (!group || !handles_add(&groups, group, &group->handle)) {
		free(group);
		return NULL;
	}
	group->id = id;
	list_append(&id->groups, &group->in_id);
	return group;
}

static int check_join(const struct cm_id *id, const struct sockaddr_in6 *named, union address *address)
{
	const char *verb = "rdma_join_multicast";

	if (!(face_attr()->flags & ROI_HCA_MULTICAST))
		return face_refuse(verb, ENOSYS,
				   "the device has no multicast, as under TLS or the iwarp profile");
	if (!cm_is_datagram(id))
		return face_refuse(verb, EINVAL, "the id is not of a datagram port space");
	if (!cm_id_has_device(id) || (id->state != CM_BOUND && id->state != CM_ADDRESS_KNOWN))
		return face_refuse(verb, EINVAL,
				   "the id must be bound to an interface's address, or resolved");
	/* The group would be reached through the main address, and so leave the host. */
	if (address_is_loopback(&id->local) && !id->has_gid)
		return face_refuse(verb, EINVAL, "multicast on loopback needs `--interface lo`");
	if (!address_from_sockaddr(address, (const struct sockaddr *)named) ||
	    !address_is_multicast(address))
		return face_refuse(verb, EINVAL, "the address is not an IP multicast group");
	return 0;
}

int cm_join(struct cm_call *call)
{
	union address address;
	int error = check_join(call->id, &call->in.join.addr, &address);

	if (error)
		return error;
	struct cm_group *group = new_group(call->id);
	if (!group)
		return ENOMEM;
	struct cm_event *event = cm_event_post(call->id, CM_MULTICAST_JOIN, 0);
	if (!event) {
		drop(group);
		return ENOMEM;
	}
	event->group = group;
	event->body.uid = call->in.join.uid;
	event->body.id = call->out.handle = group->handle;
	event->body.param.ud.qp_num = ROI_QP_NUMBER_MULTICAST;
	event->body.param.ud.qkey = CM_QKEY;
	event->body.param.ud.ah_attr = cm_route_to(call->id, &address);
	return 0;
}

int cm_leave(struct cm_call *call)
{
	struct cm_group *group = handles_find(&groups, call->in.destroy_id.id);

	if (!group)
		return ENOENT;
	if (group->id->channel != call->channel)
		return EINVAL;
	call->out.events_reported = group->events_reported;
	drop(group);
	return 0;
}
