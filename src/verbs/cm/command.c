/* Decodes a command, finds its id, runs it and copies its response out. */
#include "verbs/cm/cm.h"
#include "verbs/cm/internal.h"
#include "verbs/rebind/thread_sanitizer.h"

#include <pthread.h>
#include <string.h>

struct command {
	int (*run)(struct cm_call *call);
	/* Older libraries know shorter forms of some structures. */
	size_t least_in, least_out;
	size_t id_at, response_at;
	size_t out_size; /* 0 if there is no response */
	bool has_id;
	bool waits;
	bool destroys; /* in a child of fork(), it succeeds on what was inherited */
};

#define IN(type) .least_in = sizeof(struct type)
#define IN_UP_TO(type, member) .least_in = offsetof(struct type, member)
#define ID(type) .has_id = true, .id_at = offsetof(struct type, id)
#define OUT_UP_TO(type, size, least) \
	.response_at = offsetof(struct type, response), .out_size = (size), .least_out = (least)
#define OUT(type, response) OUT_UP_TO(type, sizeof(response), sizeof(response))
#define OUT_GROWN(type, response, member) OUT_UP_TO(type, sizeof(response), offsetof(response, member))

/* The commands that take any address family are left out. librdmacm tries one at start-up, and when
 * that is refused it keeps to those for IP. */
static const struct command commands[] = {
	[RDMA_USER_CM_CMD_CREATE_ID] = {cm_create_id, IN(rdma_ucm_create_id),
					OUT(rdma_ucm_create_id, uint32_t)},
	[RDMA_USER_CM_CMD_DESTROY_ID] = {cm_destroy_id, IN(rdma_ucm_destroy_id),
					 ID(rdma_ucm_destroy_id), OUT(rdma_ucm_destroy_id, uint32_t),
					 .destroys = true},
	[RDMA_USER_CM_CMD_BIND_IP] = {cm_bind, IN(rdma_ucm_bind_ip), ID(rdma_ucm_bind_ip)},
	[RDMA_USER_CM_CMD_RESOLVE_IP] = {cm_resolve_address, IN(rdma_ucm_resolve_ip),
					 ID(rdma_ucm_resolve_ip)},
	[RDMA_USER_CM_CMD_RESOLVE_ROUTE] = {cm_resolve_route, IN(rdma_ucm_resolve_route),
					    ID(rdma_ucm_resolve_route)},
	[RDMA_USER_CM_CMD_QUERY_ROUTE] = {cm_query_route, IN(rdma_ucm_query), ID(rdma_ucm_query),
					  OUT_GROWN(rdma_ucm_query, struct rdma_ucm_query_route_resp,
						    ibdev_index)},
	[RDMA_USER_CM_CMD_CONNECT] = {cm_connect, IN_UP_TO(rdma_ucm_connect, ece),
				      ID(rdma_ucm_connect)},
	[RDMA_USER_CM_CMD_LISTEN] = {cm_listen, IN(rdma_ucm_listen), ID(rdma_ucm_listen)},
	[RDMA_USER_CM_CMD_ACCEPT] = {cm_accept, IN_UP_TO(rdma_ucm_accept, ece), ID(rdma_ucm_accept)},
	[RDMA_USER_CM_CMD_REJECT] = {cm_reject, IN(rdma_ucm_reject), ID(rdma_ucm_reject)},
	[RDMA_USER_CM_CMD_DISCONNECT] = {cm_disconnect, IN(rdma_ucm_disconnect),
					 ID(rdma_ucm_disconnect)},
	[RDMA_USER_CM_CMD_INIT_QP_ATTR] = {cm_init_qp_attr, IN(rdma_ucm_init_qp_attr),
					   ID(rdma_ucm_init_qp_attr),
					   OUT(rdma_ucm_init_qp_attr, struct ib_uverbs_qp_attr)},
	[RDMA_USER_CM_CMD_GET_EVENT] = {cm_get_event, IN(rdma_ucm_get_event),
					OUT_GROWN(rdma_ucm_get_event, struct rdma_ucm_event_resp,
						  reserved),
					.waits = true},
	[RDMA_USER_CM_CMD_SET_OPTION] = {cm_set_option, IN(rdma_ucm_set_option),
					 ID(rdma_ucm_set_option)},
	[RDMA_USER_CM_CMD_NOTIFY] = {cm_notify, IN(rdma_ucm_notify), ID(rdma_ucm_notify)},
	[RDMA_USER_CM_CMD_JOIN_IP_MCAST] = {cm_join, IN(rdma_ucm_join_ip_mcast),
					    ID(rdma_ucm_join_ip_mcast),
					    OUT(rdma_ucm_join_ip_mcast, uint32_t)},
	[RDMA_USER_CM_CMD_LEAVE_MCAST] = {cm_leave, IN(rdma_ucm_destroy_id),
					  OUT(rdma_ucm_destroy_id, uint32_t), .destroys = true},
	[RDMA_USER_CM_CMD_MIGRATE_ID] = {cm_migrate_id, IN(rdma_ucm_migrate_id),
					 OUT(rdma_ucm_migrate_id, uint32_t)},
	[CM_CMD_WRITE_EVENT] = {cm_write_event, IN(cm_write_event), ID(cm_write_event)},
};

static int find_id(struct cm_call *call, const struct command *command)
{
	uint32_t handle;

	memcpy(&handle, (const char *)&call->in + command->id_at, sizeof(handle));
	call->id = cm_id_find(handle);
	if (!call->id)
		return ENOENT;
	return call->id->channel == call->channel ? 0 : EINVAL;
}

static void *response_of(const struct cm_call *call, const struct command *command)
{
	uint64_t address;

	memcpy(&address, (const char *)&call->in + command->response_at, sizeof(address));
	return (void *)(uintptr_t)address;
}

static int dispatch(struct cm_call *call, const struct command *command, int cancel_state)
{
	int error = 0;

	if (cm_channel_is_inherited(call->channel))
		return command->destroys
			       ? 0
			       : face_refuse("rdma_cm", EACCES,
					     "the event channel belongs to the parent process");
	if (command->has_id)
		error = find_id(call, command);
	if (command->waits)
		error = cm_channel_wait(call->channel, cancel_state);
	return error ? error : command->run(call);
}

static int execute(struct cm_call *call, const char *bytes, size_t length, int cancel_state)
{
	struct rdma_ucm_cmd_hdr header;

	memcpy(&header, bytes, sizeof(header));
	if (header.cmd >= COUNT_OF(commands) || header.in > length - sizeof(header))
		return EINVAL;
	const struct command *command = &commands[header.cmd];
	if (!command->run)
		return ENOSYS;
	if (header.in < command->least_in)
		return EINVAL;
	memcpy(&call->in, bytes + sizeof(header), MIN(header.in, sizeof(call->in)));
	if (header.out < command->least_out)
		return ENOSPC;
	if (command->out_size && !response_of(call, command))
		return EFAULT;

	int error = dispatch(call, command, cancel_state);
	if (!error && command->out_size)
		memcpy(response_of(call, command), &call->out, MIN(header.out, command->out_size));
	return error;
}

bool cm_write(int fd, const void *bytes, size_t length, ssize_t *result)
{
	struct cm_call call;
	int cancel_state;
	int error = errno;

	/* No command is this short. It may be meant for another eventfd that took the number. */
	if (length <= sizeof(struct rdma_ucm_cmd_hdr))
		return false;
	memset(&call, 0, sizeof(call));
	list_init(&call.doomed);

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	thread_sanitizer_note_request();
	cm_lock();
	call.channel = cm_channel_find(fd);
	int failure = call.channel ? execute(&call, bytes, length, cancel_state) : 0;
	cm_unlock();
	thread_sanitizer_note_result();
	cm_ids_free(&call.doomed);
	pthread_setcancelstate(cancel_state, NULL);

	errno = failure ? failure : error;
	*result = failure ? -1 : (ssize_t)length;
	return call.channel != NULL;
}
