/* The life of an id, and its options. */
#include "verbs/cm/internal.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_ACK_TIMEOUT = 31 };

static struct handles ids;

void cm_ids_after_fork(void)
{
	ids = (struct handles){0};
}

struct cm_id *cm_id_new(enum ibv_qp_type qp_type)
{
	struct cm_id *id = calloc(1, sizeof(*id));

	if (!id || !handles_add(&ids, id, &id->handle)) {
		free(id);
		return NULL;
	}
	id->qp_type = qp_type;
	id->ack_timeout = CM_PACKET_LIFETIME + 1;
	list_init(&id->events);
	list_init(&id->groups);
	return id;
}

struct cm_id *cm_id_find(uint32_t handle)
{
	return handles_find(&ids, handle);
}

void cm_ids_mark_ports(uint8_t map[CM_PORT_MAP_SIZE])
{
	for (uint32_t handle = 0; handle < ids.capacity; handle++) {
		const struct cm_id *id = cm_id_find(handle);
		uint16_t port = id && id->connection ? address_port(&id->local) : 0;

		map[port / 8] |= (uint8_t)(1 << port % 8);
	}
}

void cm_id_adopt(struct cm_id *id, struct cm_channel *channel)
{
	list_remove(&id->in_channel);
	list_append(&channel->ids, &id->in_channel);
	id->channel = channel;
}

static void doom(struct cm_id *id, struct list *doomed)
{
	handles_remove(&ids, id->handle);
	list_remove(&id->in_timewait);
	list_remove(&id->search.node);
	list_remove(&id->in_channel);
	list_append(doomed, &id->in_channel);
}

void cm_id_unlink(struct cm_id *id, struct list *doomed)
{
	LIST_EACH(node, &id->events) {
		struct cm_event *event = CONTAINER_OF(node, struct cm_event, in_id);

		if (event->request)
			doom(event->request, doomed);
		cm_event_discard(event);
	}
	cm_groups_drop(id);
	doom(id, doomed);
}

void cm_ids_free(struct list *doomed)
{
	LIST_EACH(node, doomed) {
		struct cm_id *id = CONTAINER_OF(node, struct cm_id, in_channel);

		if (id->connection)
			roi_connection_destroy(id->connection);
		free(id);
	}
}

static int qp_type_of(const struct rdma_ucm_create_id *in, enum ibv_qp_type *qp_type)
{
	switch (in->ps) {
	case RDMA_PS_TCP:
		*qp_type = IBV_QPT_RC;
		return 0;
	case RDMA_PS_UDP:
	case RDMA_PS_IPOIB:
		*qp_type = IBV_QPT_UD;
		return 0;
	case RDMA_PS_IB:
		*qp_type = (enum ibv_qp_type)in->qp_type;
		return 0;
	default:
		return face_refuse("rdma_create_id", EINVAL, "port space %#x is unknown", in->ps);
	}
}

int cm_create_id(struct cm_call *call)
{
	enum ibv_qp_type qp_type = IBV_QPT_RC;
	int error = qp_type_of(&call->in.create_id, &qp_type);

	if (error)
		return error;
	struct cm_id *id = cm_id_new(qp_type);
	if (!id)
		return ENOMEM;
	id->uid = call->in.create_id.uid;
	id->port_space = call->in.create_id.ps;
	cm_id_adopt(id, call->channel);
	call->out.handle = id->handle;
	return 0;
}

/* An event thread that has seen the descriptor readable would block for ever if the event were taken
 * back. On an adapter, teardown is slow enough for that thread to win; here it is given a moment.
 * NULL if the id has gone meanwhile. */
static struct cm_id *await_reader(struct cm_id *id)
{
	enum { NAP_US = 100, NAPS = 1000 };
	uint32_t handle = id->handle;

	for (int naps = 0; id && !list_is_empty(&id->events) && id->channel &&
			   cm_channel_has_blocking_reader(id->channel);
	     naps++) {
		if (naps == NAPS) {
			id->channel->reader = 0;
			break;
		}
		cm_unlock();
		usleep(NAP_US);
		cm_lock();
		id = cm_id_find(handle);
	}
	return id;
}

/* librdmacm waits until the program has acknowledged as many events as the response says. */
int cm_destroy_id(struct cm_call *call)
{
	call->id = await_reader(call->id);
	if (!call->id)
		return ENOENT;
	call->out.events_reported = call->id->events_reported;
	cm_id_unlink(call->id, &call->doomed);
	return 0;
}

int cm_migrate_id(struct cm_call *call)
{
	struct cm_id *id = cm_id_find(call->in.migrate_id.id);
	struct cm_channel *from = cm_channel_find((int)call->in.migrate_id.fd);

	if (from && cm_channel_is_inherited(from))
		return face_refuse("rdma_migrate_id", EACCES, "the id belongs to the parent process");
	if (!id || !from)
		return ENOENT;
	if (id->channel != from)
		return EINVAL;
	LIST_EACH(node, &id->events) {
		struct cm_event *event = CONTAINER_OF(node, struct cm_event, in_id);

		cm_channel_remove(from, event);
		cm_channel_add(call->channel, event);
	}
	cm_id_adopt(id, call->channel);
	call->out.events_reported = id->events_reported;
	return 0;
}

static int set_byte_option(struct cm_id *id, uint32_t name, uint8_t value)
{
	if (name == RDMA_OPTION_ID_TOS) {
		id->traffic_class = value;
		return 0;
	}
	if (cm_is_datagram(id) || value > MAX_ACK_TIMEOUT)
		return EINVAL;
	id->ack_timeout = value;
	return 0;
}

static int set_binding_option(struct cm_id *id, uint32_t name, bool on)
{
	if (name == RDMA_OPTION_ID_REUSEADDR) {
		if (on ? id->state == CM_LISTENING : id->state != CM_IDLE)
			return EINVAL;
		id->share_port = on;
	} else {
		if (id->state != CM_IDLE && id->state != CM_BOUND)
			return EINVAL;
		id->v6_only = on;
		id->v6_only_chosen = true;
	}
	return id->state == CM_BOUND ? cm_id_rebind(id) : 0;
}

int cm_set_option(struct cm_call *call)
{
	const struct rdma_ucm_set_option *in = &call->in.set_option;
	const uint8_t *value = (const uint8_t *)(uintptr_t)in->optval;
	int flag;

	if (in->level != RDMA_OPTION_ID)
		return ENOSYS;
	if (!value)
		return EFAULT;
	switch (in->optname) {
	case RDMA_OPTION_ID_TOS:
	case RDMA_OPTION_ID_ACK_TIMEOUT:
		return in->optlen == 1 ? set_byte_option(call->id, in->optname, *value) : EINVAL;
	case RDMA_OPTION_ID_REUSEADDR:
	case RDMA_OPTION_ID_AFONLY:
		if (in->optlen != sizeof(flag))
			return EINVAL;
		memcpy(&flag, value, sizeof(flag));
		return set_binding_option(call->id, in->optname, flag);
	default:
		return ENOSYS;
	}
}
