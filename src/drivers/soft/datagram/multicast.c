#include "drivers/soft/datagram/multicast.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/netns.h"
#include "base/random.h"
#include "base/settings.h"
#include "drivers/soft/datagram/datagram.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/partition.h"
#include "drivers/soft/device/port.h"

#include <errno.h>
#include <linux/sock_diag.h>
#include <stdlib.h>
#include <string.h>

enum { PACKETS_PER_RUN = 64, RECEIVE_BUFFER = 4 << 20, IPV4_AT = 12, FAMILIES = 2 };
enum { HEARD_SETS = 4096, HEARD_WAYS = 8 };

/* The sender may be this far ahead of its rate. */
#define BURST (2 * MILLISECOND)

struct group;

/* A sender uses the family of its source GID, so a group listens in both. */
struct ear {
	struct actor actor;
	struct group *group; /* NULL once closed */
	int fd;
	uint32_t lost;	     /* packets, as far as the log has said */
	uint64_t policy_due; /* packets wait in the socket until then, or 0 */
};

/* Under the control lock. */
struct group {
	struct list node;
	const struct nic *nic;
	roi_gid gid;
	struct ear *ears[FAMILIES];
	uint32_t count;
	struct qp *members[MAX_GROUP_MEMBERS];
};

static struct list groups;
static uint32_t group_counts[MAX_NICS];

/* A packet comes once for each interface on its segment, so the latest serials are kept, newest first
 * in each set. Under the control lock. */
static uint64_t heard[HEARD_SETS][HEARD_WAYS];

static struct {
	struct lock lock;
	int fds[FAMILIES];
	uint64_t free_at; /* when what has been sent is paid for */
	uint64_t serial; /* of the last packet; it starts at random, so that no two senders share one */
	uint8_t packet[MULTICAST_HEADER + PORT_MTU];
} sender;

static const sa_family_t families[FAMILIES] = {AF_INET, AF_INET6};

void multicast_start(void)
{
	list_init(&groups);
	memset(group_counts, 0, sizeof group_counts);
	memset(&sender, 0, sizeof sender);
	sender.fds[0] = sender.fds[1] = -1;
	random_fill(&sender.serial, sizeof sender.serial);
}

static bool is_ipv4_group(const roi_gid *gid)
{
	union address address = address_from_gid(gid, 0);

	return address.any.sa_family == AF_INET && IN_MULTICAST(ntohl(address.v4.sin_addr.s_addr));
}

bool gid_is_multicast(const roi_gid *gid)
{
	return gid->raw[0] == 0xff || is_ipv4_group(gid);
}

/* An IPv4 group is itself. Any other GID is hashed into 239.192.0.0/14 or ff15::/96, since its own
 * scope may not be a usable one; packets carry the whole GID. */
static union address ip_group(const roi_gid *gid, sa_family_t family)
{
	roi_gid group = {{0xff, 0x15}};
	uint32_t hash = 2166136261U;

	if (is_ipv4_group(gid))
		return address_from_gid(gid, MULTICAST_PORT);
	for (size_t i = 0; i < sizeof gid->raw; i++)
		hash = (hash ^ gid->raw[i]) * 16777619U;
	if (family == AF_INET) {
		group = (roi_gid){{[10] = 0xff, [11] = 0xff}};
		hash = 0xefc00000 | (hash & 0x3ffff);
	}
	hash = htonl(hash);
	memcpy(group.raw + IPV4_AT, &hash, sizeof hash);
	return address_from_gid(&group, MULTICAST_PORT);
}

/* Each device hears a packet for itself. */
static bool is_new(const struct nic *nic, uint64_t serial)
{
	serial += nic_index(nic) * UINT64_C(0x9e3779b97f4a7c15);

	uint64_t *set = heard[serial % HEARD_SETS];

	for (size_t i = 0; i < HEARD_WAYS; i++)
		if (set[i] == serial)
			return false;
	memmove(set + 1, set, (HEARD_WAYS - 1) * sizeof *set);
	*set = serial;
	return true;
}

static void take_packet(const struct group *group, const uint8_t *packet, size_t length,
			const union address *from)
{
	struct datagram datagram;
	roi_gid gid, source = address_gid(from);

	if (!multicast_decode(packet, length, &datagram, gid.raw) || datagram.length > PORT_MTU ||
	    memcmp(&gid, &group->gid, sizeof gid) != 0 || !is_new(group->nic, datagram.serial))
		return;
	for (uint32_t i = 0; i < group->count; i++)
		datagram_deliver_to(group->members[i],
				    &(struct delivery){&datagram, packet + MULTICAST_HEADER, &source,
						       &gid, NULL, NULL});
}

/* A program that counts on every datagram just stalls, and nothing else would say why. */
static void log_losses(struct ear *ear)
{
	uint32_t counts[SK_MEMINFO_VARS] = {0};

	if (getsockopt(ear->fd, SOL_SOCKET, SO_MEMINFO, counts, &(socklen_t){sizeof counts}) ||
	    counts[SK_MEMINFO_DROPS] == ear->lost)
		return;
	log_warn("%u multicast datagrams came faster than they were taken, and are lost: raise the "
		 "sysctl net.core.rmem_max, or lower the senders' multicast-rate",
		 counts[SK_MEMINFO_DROPS] - ear->lost);
	ear->lost = counts[SK_MEMINFO_DROPS];
}

/* False once no more wait. While the policy is awaited, it drops them. */
static bool take_packets(struct ear *ear)
{
	uint8_t packet[MULTICAST_HEADER + PORT_MTU + 1];
	int count = 0;

	for (; count < PACKETS_PER_RUN; count++) {
		union address from;
		socklen_t from_length = sizeof from;
		ssize_t length = recvfrom(ear->fd, packet, sizeof packet, 0, &from.any, &from_length);

		if (length < 0)
			break;
		if (!partitions_are_awaited())
			take_packet(ear->group, packet, (size_t)length, &from);
	}
	if (count > 1)
		log_losses(ear);
	return count == PACKETS_PER_RUN;
}

static void serve_ear(struct ear *ear)
{
	uint64_t now = clock_now();

	if (partitions_are_awaited() && !ear->policy_due) {
		ear->policy_due = now + settings()->connect_timeout_ms * MILLISECOND;
		actor_watch(&ear->actor, -1, 0);
	}
	if (partitions_are_awaited() && now < ear->policy_due) {
		actor_wake_by(&ear->actor, ear->policy_due);
		return;
	}

	bool has_more = take_packets(ear);

	if (!ear->policy_due)
		return;
	if (has_more || actor_watch(&ear->actor, ear->fd, EPOLLIN))
		actor_wake_by(&ear->actor, has_more ? now : now + SECOND);
	else
		ear->policy_due = 0;
}

static void ear_run(struct actor *actor, uint32_t events)
{
	struct ear *ear = CONTAINER_OF(actor, struct ear, actor);

	(void)events;
	control_lock();
	if (ear->group)
		serve_ear(ear);
	control_unlock();
}

void multicast_wake(void)
{
	LIST_EACH(node, &groups) {
		struct group *group = CONTAINER_OF(node, struct group, node);

		for (size_t i = 0; i < FAMILIES; i++)
			if (group->ears[i])
				actor_kick(&group->ears[i]->actor);
	}
}

static void ear_free(struct actor *actor)
{
	free(CONTAINER_OF(actor, struct ear, actor));
}

/* Joins on each of the device's interfaces. False, with errno, if none took it. */
static bool join_everywhere(const struct nic *nic, int fd, const union address *address)
{
	int level = address->any.sa_family == AF_INET ? IPPROTO_IP : IPPROTO_IPV6;
	struct group_req request = {0};
	union address source;
	bool joined = false;

	memcpy(&request.gr_group, address, sizeof *address);
	errno = ENODEV;
	for (uint32_t index = 0; index < PORT_GIDS; index++)
		if (port_source(nic, index, &source, &request.gr_interface))
			joined |= !setsockopt(fd, level, MCAST_JOIN_GROUP, &request, sizeof request);
	return joined;
}

/* NULL with errno. */
static struct ear *open_ear(struct group *group, const union address *address)
{
	static const struct actor_ops ops = {.run = ear_run, .free = ear_free};
	struct ear *ear = calloc(1, sizeof *ear);
	int fd = ear ? netns_socket(0, address->any.sa_family, SOCK_DGRAM, 0) : -1, on = 1,
	    size = RECEIVE_BUFFER;

	if (fd >= 0) {
		setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
		setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, sizeof size);
		/* Or it would hear the group wherever another socket has joined it. */
		setsockopt(fd, IPPROTO_IP, IP_MULTICAST_ALL, &(int){0}, sizeof(int));
		netns_keep_to_host(0, fd);
		/* IPv6 gives a member the group's packets from any interface. */
		if (nic_has_own_interface(group->nic))
			setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, group->nic->spec.interface,
				   IF_NAMESIZE);
		actor_init(&ear->actor, &ops, control_loop());
		ear->group = group;
		ear->fd = fd;
		if (!bind(fd, &address->any, address_length(address)) &&
		    join_everywhere(group->nic, fd, address) &&
		    !(errno = actor_watch(&ear->actor, fd, EPOLLIN)))
			return ear;
	}
	fd_close(fd);
	free(ear);
	return NULL;
}

static void close_group(struct group *group)
{
	for (size_t i = 0; i < FAMILIES; i++) {
		struct ear *ear = group->ears[i];

		if (!ear)
			continue;
		actor_stop(&ear->actor);
		fd_close(ear->fd);
		ear->group = NULL;
		actor_unref(&ear->actor);
	}
	list_remove(&group->node);
	group_counts[nic_index(group->nic)]--;
	free(group);
}

/* Listens in each family and on each interface where it does not yet. Returns the first errno. */
static int listen_to(struct group *group)
{
	int error = 0;

	for (size_t i = 0; i < (is_ipv4_group(&group->gid) ? 1 : FAMILIES); i++) {
		union address address = ip_group(&group->gid, families[i]);

		if (group->ears[i])
			join_everywhere(group->nic, group->ears[i]->fd, &address);
		else if (!(group->ears[i] = open_ear(group, &address)) && !error)
			error = errno;
	}
	return error;
}

void multicast_follow_interfaces(void)
{
	control_lock();
	LIST_EACH(node, &groups)
		listen_to(CONTAINER_OF(node, struct group, node));
	control_unlock();
}

static roi_status open_group(const struct nic *nic, const roi_gid *gid, struct group **opened)
{
	struct group *group =
		group_counts[nic_index(nic)] < MAX_MULTICAST_GROUPS ? calloc(1, sizeof *group) : NULL;

	if (!group)
		return fail(ROI_NO_RESOURCES,
			    "a process can be in at most %d multicast groups on a device",
			    MAX_MULTICAST_GROUPS);
	group->nic = nic;
	group->gid = *gid;
	list_append(&groups, &group->node);
	group_counts[nic_index(nic)]++;

	int error = listen_to(group);

	if (!group->ears[0] && !group->ears[1]) {
		close_group(group);
		return fail_errno(error, "cannot join the IP multicast group");
	}
	*opened = group;
	return ROI_OK;
}

static struct group *find_group(const struct nic *nic, const roi_gid *gid)
{
	LIST_EACH(node, &groups) {
		struct group *group = CONTAINER_OF(node, struct group, node);

		if (group->nic == nic && memcmp(&group->gid, gid, sizeof *gid) == 0)
			return group;
	}
	return NULL;
}

/* The queue pair's place among the members, or the count of members. */
static uint32_t place_of(const struct group *group, const struct qp *qp)
{
	uint32_t place = 0;

	while (place < group->count && group->members[place] != qp)
		place++;
	return place;
}

static roi_status attach(struct qp *qp, const roi_gid *gid)
{
	struct group *group = find_group(qp->nic, gid);
	roi_status status = group ? ROI_OK : open_group(qp->nic, gid, &group);

	if (!group || place_of(group, qp) < group->count)
		return status;
	if (group->count == MAX_GROUP_MEMBERS)
		return fail(ROI_NO_RESOURCES,
			    "a multicast group can have at most %d queue pairs of one process",
			    MAX_GROUP_MEMBERS);
	group->members[group->count++] = qp;
	qp->groups++;
	return ROI_OK;
}

roi_status multicast_check_allowed(void)
{
	if (settings_want_tls())
		return fail(ROI_NOT_SUPPORTED,
			    "there is no multicast under TLS, which cannot protect it");
	return ROI_OK;
}

roi_status multicast_attach(roi_qp *handle, const roi_gid *gid)
{
	struct qp *qp = roi_driver_get(handle);

	if (multicast_check_allowed())
		return ROI_NOT_SUPPORTED;
	if (qp->attr.type != ROI_QP_UD)
		return fail(ROI_INVALID, "only a datagram queue pair can join a multicast group");
	if (!gid_is_multicast(gid))
		return fail(ROI_INVALID, "the GID is not a multicast group's");
	control_lock();

	roi_status status = attach(qp, gid);

	control_unlock();
	return status;
}

roi_status multicast_detach(roi_qp *handle, const roi_gid *gid)
{
	struct qp *qp = roi_driver_get(handle);

	control_lock();

	struct group *group = find_group(qp->nic, gid);
	uint32_t place = group ? place_of(group, qp) : 0;
	bool is_member = group && place < group->count;

	if (is_member) {
		group->members[place] = group->members[--group->count];
		qp->groups--;
		if (!group->count)
			close_group(group);
	}
	control_unlock();
	return is_member
		       ? ROI_OK
		       : fail(ROI_INVALID, "queue pair %#x is not in that multicast group", qp->number);
}

/* With the sender's lock held. */
static int aim(int fd, const union address *source, uint32_t interface, const union address *group,
	       int hops)
{
	struct ip_mreqn by = {.imr_ifindex = (int)interface};

	if (group->any.sa_family == AF_INET6)
		return setsockopt(fd, IPPROTO_IPV6, IPV6_MULTICAST_IF, &interface, sizeof interface) ||
		       setsockopt(fd, IPPROTO_IPV6, IPV6_MULTICAST_HOPS, &hops, sizeof hops);
	if (source->any.sa_family == AF_INET)
		by.imr_address = source->v4.sin_addr;
	return setsockopt(fd, IPPROTO_IP, IP_MULTICAST_IF, &by, sizeof by) ||
	       setsockopt(fd, IPPROTO_IP, IP_MULTICAST_TTL, &hops, sizeof hops);
}

/* Returns 0 or an errno. */
static int send_packet(const struct nic *nic, const struct destination *to, const uint8_t *packet,
		       size_t length)
{
	union address source;
	uint32_t interface;

	if (!port_source(nic, to->source_gid_index, &source, &interface))
		return EADDRNOTAVAIL;

	union address group = ip_group(&to->gid, source.any.sa_family);
	int *fd = &sender.fds[group.any.sa_family == AF_INET6];

	if (*fd < 0)
		*fd = netns_socket(0, group.any.sa_family, SOCK_DGRAM, 0);
	if (*fd < 0 || aim(*fd, &source, interface, &group, MAX(to->hop_limit, 1)) ||
	    sendto(*fd, packet, length, 0, &group.any, address_length(&group)) < 0)
		return errno;
	return 0;
}

enum flow_result multicast_send(const struct nic *nic, const struct destination *to,
				const struct datagram *datagram, const uint8_t *payload)
{
	uint8_t *packet = sender.packet;
	size_t length = MULTICAST_HEADER + datagram->length;
	struct datagram numbered = *datagram;
	uint64_t now = clock_now();

	lock_take(&sender.lock);
	memcpy(packet + MULTICAST_HEADER, payload, datagram->length);
	numbered.serial = sender.serial + 1;
	multicast_encode(packet, &numbered, to->gid.raw);

	int error = sender.free_at > now + BURST ? EAGAIN : send_packet(nic, to, packet, length);

	if (!error) {
		sender.serial++;
		sender.free_at = MAX(sender.free_at, now) +
				 length * 8 * MICROSECOND / MAX(settings()->multicast_rate, 1U);
	}
	lock_release(&sender.lock);
	if (error && error != EAGAIN)
		log_warn("a multicast datagram was dropped: %s", strerror(error));
	return !error ? FLOW_TAKEN : error == EAGAIN ? FLOW_LATER : FLOW_LOST;
}
