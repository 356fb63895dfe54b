#include "verbs/hooks/nldev.h"

#include "base/netlink_message.h"
#include "verbs/hooks/facts.h"

#include <endian.h>
#include <errno.h>
#include <net/if.h>
#include <rdma/rdma_netlink.h>
#include <stdlib.h>
#include <string.h>

#define ATTR(name) RDMA_NLDEV_ATTR_##name

enum { QP_ENTRY_ROOM = 128, NOT_GIVEN = -1 };

struct exchange {
	const struct nlmsghdr *request;
	unsigned address;
	int64_t device, port; /* that the request names */
	struct replies *replies;
	union datagram overflow; /* is written instead when there is no memory */
	bool has_overflowed;
	struct facts facts;
	struct nlmsghdr *message;
	struct rtattr *table;
};

static bool is_dump(const struct exchange *exchange)
{
	return exchange->request->nlmsg_flags & NLM_F_DUMP;
}

static struct nlmsghdr *add_message(struct exchange *exchange, uint16_t type)
{
	struct replies *replies = exchange->replies;
	union datagram *grown = reallocarray(replies->datagrams, replies->count + 1, sizeof(*grown));
	union datagram *datagram = grown ? &grown[replies->count++] : &exchange->overflow;

	if (grown)
		replies->datagrams = grown;
	exchange->has_overflowed |= !grown;
	*datagram = (union datagram){0};

	struct nlmsghdr *message = &datagram->header;

	message_start(message, type, is_dump(exchange) ? NLM_F_MULTI : 0, 0);
	message->nlmsg_seq = exchange->request->nlmsg_seq;
	message->nlmsg_pid = exchange->address;
	return exchange->message = message;
}

static struct nlmsghdr *begin_reply(struct exchange *exchange)
{
	struct nlmsghdr *message = add_message(exchange, exchange->request->nlmsg_type);

	message_add_u32(message, ATTR(DEV_INDEX), exchange->facts.index);
	message_add_text(message, ATTR(DEV_NAME), exchange->facts.device->attr.name);
	return message;
}

static void tell_of_device(struct exchange *exchange)
{
	const struct facts *facts = &exchange->facts;
	struct nlmsghdr *message = begin_reply(exchange);

	message_add_u32(message, ATTR(PORT_INDEX), facts->attr.phys_port_cnt);
	message_add_u64(message, ATTR(CAP_FLAGS), facts->attr.device_cap_flags);
	message_add_text(message, ATTR(FW_VERSION), facts->attr.fw_ver);
	message_add_u64(message, ATTR(NODE_GUID), be64toh(facts->attr.node_guid));
	message_add_u64(message, ATTR(SYS_IMAGE_GUID), be64toh(facts->attr.sys_image_guid));
	message_add_u8(message, ATTR(DEV_NODE_TYPE), (uint8_t)facts->device->ibv.node_type);
	message_add_text(message, ATTR(DEV_PROTOCOL),
			 face_is_iwarp()	      ? "iw"
			 : facts_is_infiniband(facts) ? "ib"
						      : "roce");
}

static void tell_of_port(struct exchange *exchange)
{
	const struct facts *facts = &exchange->facts;
	const char *interface = facts->device->attr.interface;
	struct nlmsghdr *message = begin_reply(exchange);
	union ibv_gid gid = {0};

	message_add_u32(message, ATTR(PORT_INDEX), ONLY_PORT);
	if (facts_is_infiniband(facts)) {
		ibv_query_gid(facts->context, ONLY_PORT, 0, &gid);
		message_add_u64(message, ATTR(CAP_FLAGS), facts->port.port_cap_flags);
		message_add_u64(message, ATTR(SUBNET_PREFIX), be64toh(gid.global.subnet_prefix));
		message_add_u32(message, ATTR(LID), facts->port.lid);
		message_add_u32(message, ATTR(SM_LID), facts->port.sm_lid);
		message_add_u8(message, ATTR(LMC), facts->port.lmc);
	}
	message_add_u8(message, ATTR(PORT_STATE), (uint8_t)facts->port.state);
	message_add_u8(message, ATTR(PORT_PHYS_STATE), facts->port.phys_state);
	if (*interface) {
		message_add_u32(message, ATTR(NDEV_INDEX), if_nametoindex(interface));
		message_add_text(message, ATTR(NDEV_NAME), interface);
	}
}

static void tell_of_resources(struct exchange *exchange)
{
	static const char *const names[RESOURCES] = {
		[RESOURCE_PD] = "pd", [RESOURCE_CQ] = "cq",
		[RESOURCE_QP] = "qp", [RESOURCE_CONNECTION] = "cm_id",
		[RESOURCE_MR] = "mr", [RESOURCE_SRQ] = "srq"};
	const struct monitor_device *usage = facts_usage(&exchange->facts);
	struct nlmsghdr *message = begin_reply(exchange);
	struct rtattr *table = message_nest(message, ATTR(RES_SUMMARY));

	for (enum resource resource = 0; resource < RESOURCES; resource++) {
		struct rtattr *entry = message_nest(message, ATTR(RES_SUMMARY_ENTRY));

		message_add_text(message, ATTR(RES_SUMMARY_ENTRY_NAME), names[resource]);
		message_add_u64(message, ATTR(RES_SUMMARY_ENTRY_CURR), usage->resources[resource]);
		message_end_nest(message, entry);
	}
	message_end_nest(message, table);
}

static uint8_t qp_type_of(const struct monitor_qp *qp)
{
	static const uint8_t types[] = {[ROI_QP_RC] = IBV_QPT_RC,
					[ROI_QP_UC] = IBV_QPT_UC,
					[ROI_QP_UD] = IBV_QPT_UD,
					[ROI_QP_XRC_SEND] = IBV_QPT_XRC_SEND,
					[ROI_QP_XRC_RECEIVE] = IBV_QPT_XRC_RECV};

	return (size_t)qp->type < COUNT_OF(types) ? types[qp->type] : IBV_QPT_DRIVER;
}

static void tell_of_qp(const struct monitor_qp *qp, pid_t owner, void *context)
{
	struct exchange *exchange = context;

	if (!exchange->table || exchange->message->nlmsg_len > DATAGRAM_SIZE - QP_ENTRY_ROOM)
		exchange->table = message_nest(begin_reply(exchange), ATTR(RES_QP));

	struct nlmsghdr *message = exchange->message;
	struct rtattr *entry = message_nest(message, ATTR(RES_QP_ENTRY));

	message_add_u32(message, ATTR(PORT_INDEX), ONLY_PORT);
	message_add_u32(message, ATTR(RES_LQPN), qp->number);
	if (qp->peer_number) {
		message_add_u32(message, ATTR(RES_RQPN), qp->peer_number);
		message_add_u32(message, ATTR(RES_RQ_PSN), qp->receive_psn);
	}
	message_add_u32(message, ATTR(RES_SQ_PSN), qp->send_psn);
	message_add_u8(message, ATTR(RES_TYPE), qp_type_of(qp));
	message_add_u8(message, ATTR(RES_STATE), (uint8_t)qp->report.state);
	message_add_u32(message, ATTR(RES_PID), (uint32_t)owner);
	message_end_nest(message, entry);
	message_end_nest(message, exchange->table);
}

static void tell_of_qps(struct exchange *exchange)
{
	exchange->table = NULL;
	facts_each_qp(&exchange->facts, tell_of_qp, exchange);
}

static void tell_of_counters(struct exchange *exchange)
{
	bool names_resource = attribute_of(exchange->request, 0, ATTR(STAT_RES));

	/* No queue pair or region has counters of its own. */
	if (names_resource && is_dump(exchange))
		return;

	struct nlmsghdr *message = begin_reply(exchange);

	message_add_u32(message, ATTR(PORT_INDEX), ONLY_PORT);
	if (names_resource)
		return message_add_u32(message, ATTR(STAT_MODE), RDMA_COUNTER_MODE_NONE);

	const struct totals *totals = &facts_usage(&exchange->facts)->totals;
	struct rtattr *table = message_nest(message, ATTR(STAT_HWCOUNTERS));

	for (enum total total = 0; total < TOTALS; total++) {
		struct rtattr *entry = message_nest(message, ATTR(STAT_HWCOUNTER_ENTRY));

		message_add_text(message, ATTR(STAT_HWCOUNTER_ENTRY_NAME), total_name(total));
		message_add_u64(message, ATTR(STAT_HWCOUNTER_ENTRY_VALUE), totals->of[total]);
		message_end_nest(message, entry);
	}
	message_end_nest(message, table);
}

static void tell_of_system(struct exchange *exchange)
{
	struct nlmsghdr *message = add_message(exchange, exchange->request->nlmsg_type);

	message_add_u8(message, RDMA_NLDEV_SYS_ATTR_NETNS_MODE,
		       1); /* all namespaces have the devices */
	message_add_u8(message, RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK, 1);
}

static int tell_of_each(struct exchange *exchange, void (*tell)(struct exchange *exchange))
{
	bool all = exchange->device == NOT_GIVEN && is_dump(exchange);
	int error = all ? 0 : EINVAL;

	if (exchange->port != NOT_GIVEN && exchange->port != ONLY_PORT)
		return EINVAL;
	for (unsigned device = 0; face_device(device); device++) {
		if (!all && device != exchange->device)
			continue;
		if (!facts_gather(device, &exchange->facts))
			return EIO;
		tell(exchange);
		facts_end(&exchange->facts);
		error = 0;
	}
	return error;
}

/* False if it is malformed. */
static bool read_index(const struct nlmsghdr *request, uint16_t type, int64_t *index)
{
	const struct rtattr *attribute = attribute_of(request, 0, type);

	if (attribute && length_of(attribute) != sizeof(uint32_t))
		return false;
	*index = attribute ? (int64_t) * (const uint32_t *)RTA_DATA(attribute) : NOT_GIVEN;
	return true;
}

/* librdmacm turns to sysfs when it is not told of its character device. */
static int carry_out(struct exchange *exchange)
{
	static void (*const tellers[])(struct exchange *) = {
		[RDMA_NLDEV_CMD_GET] = tell_of_device,
		[RDMA_NLDEV_CMD_PORT_GET] = tell_of_port,
		[RDMA_NLDEV_CMD_RES_GET] = tell_of_resources,
		[RDMA_NLDEV_CMD_RES_QP_GET] = tell_of_qps,
		[RDMA_NLDEV_CMD_STAT_GET] = tell_of_counters,
		[RDMA_NLDEV_CMD_STAT_GET_STATUS] = tell_of_counters,
	};
	size_t command = RDMA_NL_GET_OP(exchange->request->nlmsg_type);

	if (RDMA_NL_GET_CLIENT(exchange->request->nlmsg_type) != RDMA_NL_NLDEV ||
	    !read_index(exchange->request, ATTR(DEV_INDEX), &exchange->device) ||
	    !read_index(exchange->request, ATTR(PORT_INDEX), &exchange->port))
		return EINVAL;
	if (command == RDMA_NLDEV_CMD_SYS_GET) {
		tell_of_system(exchange);
		return 0;
	}
	return command < COUNT_OF(tellers) && tellers[command]
		       ? tell_of_each(exchange, tellers[command])
		       : EOPNOTSUPP;
}

bool nldev_answer(const struct nlmsghdr *request, unsigned address, struct replies *replies)
{
	struct exchange exchange = {request, address, NOT_GIVEN, NOT_GIVEN, .replies = replies};
	struct nlmsgerr verdict = {-carry_out(&exchange), *request};

	if (!verdict.error && is_dump(&exchange))
		message_start(add_message(&exchange, NLMSG_DONE), NLMSG_DONE, NLM_F_MULTI, sizeof(int));
	else if (verdict.error || (request->nlmsg_flags & NLM_F_ACK))
		memcpy(message_start(add_message(&exchange, NLMSG_ERROR), NLMSG_ERROR, NLM_F_CAPPED,
				     sizeof(verdict)),
		       &verdict, sizeof(verdict));
	return !exchange.has_overflowed;
}
