/* The alternate path, and the migration states. The two paths are IPv4 and IPv6 loopback. */
#include "fixture/fixture.h"

#include <netinet/in.h>
#include <sys/socket.h>

enum { MOST_DESCRIPTORS = 256 };

static struct ibv_qp_attr query(const struct end *end)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	assert_int_equal(ibv_query_qp(end->qp, &attr, IBV_QP_PATH_MIG_STATE | IBV_QP_AV, &init), 0);
	return attr;
}

/* Shuts down this process's connections over the family, and counts them. IPv6 listeners take IPv4. */
static int cut_connections(int family)
{
	int count = 0;

	for (int fd = 0; fd < MOST_DESCRIPTORS; fd++) {
		struct sockaddr_in6 peer = {0};
		socklen_t length = sizeof(peer);
		if (getpeername(fd, (struct sockaddr *)&peer, &length) != 0 ||
		    (peer.sin6_family != AF_INET && peer.sin6_family != AF_INET6))
			continue;
		bool is_ipv6 = peer.sin6_family == AF_INET6 && !IN6_IS_ADDR_V4MAPPED(&peer.sin6_addr);
		if (is_ipv6 == (family == AF_INET6))
			count += shutdown(fd, SHUT_RDWR) == 0;
	}
	return count;
}

static void arm_both(const char *address)
{
	load_alternate(a, address, address);
	load_alternate(b, address, address);
	carries(a);
	assert_int_equal(query(a).path_mig_state, IBV_MIG_ARMED);
	assert_int_equal(query(b).path_mig_state, IBV_MIG_ARMED);
}

static void both_migrate_to(const char *address)
{
	union ibv_gid gid = gid_of(address);
	struct ibv_qp *told[2];

	for (size_t i = 0; i < COUNT(told); i++) {
		struct ibv_async_event event;
		check(readable(device->async_fd, PATIENCE_MS), "no event came");
		assert_int_equal(ibv_get_async_event(device, &event), 0);
		ibv_ack_async_event(&event);
		assert_int_equal(event.event_type, IBV_EVENT_PATH_MIG);
		told[i] = event.element.qp;
	}
	assert_ptr_not_equal(told[0], told[1]);
	carries(a);
	carries(b);
	for (struct end *end = a; end; end = end == a ? b : NULL) {
		struct ibv_qp_attr attr = query(end);
		assert_int_equal(attr.path_mig_state, IBV_MIG_MIGRATED);
		assert_memory_equal(&attr.ah_attr.grh.dgid, &gid, sizeof(gid));
	}
	no_event();
}

static void pair_with_ipv6(void)
{
	if (gid_index("::1") < 0)
		skip_because("loopback has no IPv6 address");
	pair(.size = LONG);
}

TEST(either_end_forces_a_migration_and_rearms)
{
	pair_with_ipv6();
	assert_true(limits().device_cap_flags & IBV_DEVICE_AUTO_PATH_MIG);
	arm_both("::1");
	force_migration(a);
	both_migrate_to("::1");
	arm_both("127.0.0.1");
	force_migration(b);
	both_migrate_to("127.0.0.1");
	/* The first path has really been left: cutting what is there is no loss. */
	arm_both("::1");
	cut_connections(AF_INET6);
	carries(a);
	assert_int_equal(query(a).path_mig_state, IBV_MIG_ARMED);
	no_event();
}

TEST(lost_path_migrates_in_the_middle_of_a_write)
{
	pair_with_ipv6();
	arm_both("::1");
	post(a, IBV_WR_RDMA_WRITE, .length = LONG);
	assert_true(cut_connections(AF_INET) > 0);
	done(a, 0);
	landed(b, 0, a, 0, LONG);
	both_migrate_to("::1");
}

TEST(alternate_at_one_end_alone_is_an_error_event)
{
	pair_with_ipv6();
	load_alternate(a, "::1", "::1");
	assert_int_equal(query(a).path_mig_state, IBV_MIG_REARM);
	carries(a);
	raised(IBV_EVENT_PATH_MIG_ERR, a->qp);
	assert_int_equal(query(a).path_mig_state, IBV_MIG_MIGRATED);
	carries(b);
}

MAIN(CASE(either_end_forces_a_migration_and_rearms), CASE(lost_path_migrates_in_the_middle_of_a_write),
     CASE(alternate_at_one_end_alone_is_an_error_event))
