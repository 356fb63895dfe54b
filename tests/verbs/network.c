/* What needs a network of its own: multicast, changing addresses and links, and a silent path.
 *
 * tests/programs/test_verbs_network.py runs this in a new network namespace. */
#include "fixture/fixture.h"

#include <net/if.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>

#define HERE_ADDRESS "10.7.0.1"
#define THERE_ADDRESS "10.7.0.2"
#define MULTICAST_NUMBER 0xffffff

static void ip(const char *commands)
{
	FILE *pipe = popen("ip -batch -", "w"); /* NOLINT(cert-env33-c) */
	assert_non_null(pipe);
	fprintf(pipe, "%s\n", commands);
	check(pclose(pipe) == 0, "ip failed: %s", commands);
}

/* Nothing here may run on a real network. */
__attribute__((constructor)) static void refuse_other_networks(void)
{
	unsetenv("LD_PRELOAD");
	if (if_nametoindex("roi-near"))
		return;
	fputs("run this through tests/programs/test_verbs_network.py\n", stderr);
	exit(2);
}

static void await_address(const char *address, bool present)
{
	for (uint64_t start = now_ms(); (gid_index(address) >= 0) != present;)
		check(patient(start), "the GID table did not follow %s", address);
}

static void await_event(enum ibv_event_type type)
{
	struct ibv_async_event event;
	do {
		check(readable(device->async_fd, PATIENCE_MS), "no \"%s\" came",
		      ibv_event_type_str(type));
		assert_int_equal(ibv_get_async_event(device, &event), 0);
		ibv_ack_async_event(&event);
	} while (event.event_type != type);
	assert_int_equal(event.element.port_num, 1);
}

static enum ibv_port_state port_state(void)
{
	struct ibv_port_attr port;
	assert_int_equal(ibv_query_port(device, 1, &port), 0);
	return port.state;
}

TEST(addresses_come_and_go_and_keep_their_indexes)
{
	ip("address add 10.7.1.1/24 dev roi-near");
	await_event(IBV_EVENT_GID_CHANGE);
	await_address("10.7.1.1", true);
	ip("address add fd07:1::1/64 dev roi-near nodad");
	await_address("fd07:1::1", true);
	int index = gid_index("fd07:1::1");
	ip("address del 10.7.1.1/24 dev roi-near");
	await_address("10.7.1.1", false);
	assert_int_equal(gid_index("fd07:1::1"), index);
	pair(.address = "fd07:1::1");
	carries(a);
}

static void await_main_address(const char *address)
{
	union ibv_gid wanted = gid_of(address), gid;

	for (uint64_t start = now_ms(); gid_index(address) != 0;)
		check(patient(start), "%s did not become the main address", address);
	for (int index = 0; index < 4; index++) {
		assert_int_equal(ibv_query_gid(device, 1, index, &gid), 0);
		assert_memory_equal(&gid, &wanted, sizeof(gid));
	}
}

static bool lists_loopback(void)
{
	return gid_index("127.0.0.1") >= 0 || gid_index("::1") >= 0;
}

TEST(loopback_is_listed_only_when_there_is_nothing_else)
{
	await_main_address(HERE_ADDRESS);
	assert_int_equal(gid_index("fd07::1"), 4);
	assert_false(lists_loopback());
	ip("address del " HERE_ADDRESS "/24 dev roi-near");
	await_main_address("fd07::1");
	assert_false(lists_loopback());
	ip("address del fd07::1/64 dev roi-near");
	await_main_address("127.0.0.1");
	await_address("::1", true);
	ip("address add fe80::7/64 dev roi-near nodad");
	await_main_address("fe80::7");
	assert_false(lists_loopback());
	pair(.address = "fe80::7");
	carries(a);
	ip("address add " THERE_ADDRESS "/24 dev roi-far");
	await_main_address(THERE_ADDRESS);
	ip("address add " HERE_ADDRESS "/24 dev roi-near");
	await_address(HERE_ADDRESS, true);
	await_main_address(THERE_ADDRESS);
	assert_false(lists_loopback());
}

TEST(an_address_stays_while_one_of_its_prefixes_does)
{
	ip("address add 10.7.1.1/24 dev roi-near\naddress add 10.7.1.1/32 dev roi-near\n"
	   "link add roi-bridge type bridge\nlink set roi-near master roi-bridge\n"
	   "link set roi-near nomaster\naddress del 10.7.1.1/24 dev roi-near\n"
	   "address add 10.7.2.1/24 dev roi-near");
	await_address("10.7.2.1", true);
	assert_true(gid_index("10.7.1.1") >= 0);
	ip("address del 10.7.1.1/32 dev roi-near");
	await_address("10.7.1.1", false);
}

TEST(port_follows_its_interfaces)
{
	assert_int_equal(port_state(), IBV_PORT_ACTIVE);
	ip("link set roi-near down\nlink set lo down");
	await_event(IBV_EVENT_PORT_ERR);
	assert_int_equal(port_state(), IBV_PORT_DOWN);
	ip("link set lo up\nlink set roi-near up");
	await_event(IBV_EVENT_PORT_ACTIVE);
	assert_int_equal(port_state(), IBV_PORT_ACTIVE);
	await_address(HERE_ADDRESS, true);
	pair(.address = HERE_ADDRESS);
	carries(a);
}

static struct end *member(const char *address, const char *group)
{
	union ibv_gid gid = gid_of(group);
	struct end *end = make_end(.type = IBV_QPT_UD, .address = address);
	connect_to(end, end);
	assert_int_equal(ibv_attach_mcast(end->qp, &gid, 0), 0);
	for (int id = 0; id < 4; id++)
		receive(end, .id = id, .length = GRH + 8);
	return end;
}

static int leave(struct end *end, const char *group)
{
	union ibv_gid gid = gid_of(group);
	return ibv_detach_mcast(end->qp, &gid, 0);
}

static void shout(const char *group, uint32_t qkey)
{
	post(a, IBV_WR_SEND, .length = 8, .ah = make_ah(route_between(a->shape.address, group)),
	     .destination = MULTICAST_NUMBER, .qkey = qkey);
	done(a, 0);
}

static void hears(struct end *end, uint64_t id)
{
	assert_int_equal(received(end, id, GRH + 8).src_qp, a->number);
	undefined(end, 0, GRH);
	landed(end, GRH, a, 0, 8);
}

static void hears_nothing_but_a_header(struct end *end, uint64_t id)
{
	received(end, id, GRH);
	undefined(end, 0, GRH);
}

static void exercise_group(const char *address, const char *group, const char *other_group)
{
	a = make_end(.type = IBV_QPT_UD, .address = address);
	connect_to(a, a);
	struct end *first = member(address, group), *second = member(address, group);
	struct end *outsider = member(address, other_group);
	union ibv_gid gid = gid_of(group);
	assert_int_equal(ibv_attach_mcast(first->qp, &gid, 0), 0);

	shout(group, QKEY + 1);
	shout(group, QKEY);
	hears(first, 0);
	hears(second, 0);
	assert_int_equal(destroy(first->qp), EBUSY);
	assert_int_equal(leave(first, group), 0);
	assert_int_equal(leave(first, group), EINVAL);
	shout(group, QKEY);
	hears(second, 1);
	/* Whatever else had reached one of them would come before this. */
	assert_int_equal(ibv_attach_mcast(first->qp, &gid, 0) | ibv_attach_mcast(outsider->qp, &gid, 0),
			 0);
	post(a, IBV_WR_SEND, .ah = make_ah(route_between(address, group)),
	     .destination = MULTICAST_NUMBER);
	done(a, 0);
	hears_nothing_but_a_header(first, 1);
	hears_nothing_but_a_header(second, 2);
	hears_nothing_but_a_header(outsider, 0);
	assert_int_equal(leave(first, group) | leave(outsider, group), 0);
	assert_int_equal(leave(second, group) | leave(outsider, other_group), 0);
}

TEST(multicast_reaches_each_member_once)
{
	exercise_group(HERE_ADDRESS, "239.7.0.1", "239.7.0.2");
}

TEST(multicast_works_over_ipv6)
{
	exercise_group("fd07::1", "ff0e::7:1", "ff0e::7:2");
}

/* The cable's other end hears what this end sends, as a second interface on a segment does. */
TEST(multicast_comes_once_on_two_interfaces_of_a_segment)
{
	ip("address add 10.7.0.3/24 dev roi-far\naddress add fd07::3/64 dev roi-far nodad");
	FILE *setting = fopen("/proc/sys/net/ipv4/conf/roi-far/accept_local", "we");
	check(setting && fputs("1", setting) >= 0 && fclose(setting) == 0, "cannot set accept_local");
	await_address("fd07::3", true);
	exercise_group(HERE_ADDRESS, "239.7.0.1", "239.7.0.2");
	exercise_group("fd07::1", "ff0e::7:1", "ff0e::7:2");
}

static bool has_joined(const char *interface, const char *group)
{
	char command[128];
	snprintf(command, sizeof(command), "ip maddress show dev %s | grep -q %s", interface, group);
	return system(command) == 0; /* NOLINT(cert-env33-c) */
}

TEST(multicast_is_heard_on_an_interface_that_comes_later)
{
	struct end *early = member(HERE_ADDRESS, "239.7.0.1");

	ip("link add late type veth peer name late-far\naddress add 10.7.2.1/24 dev late\n"
	   "link set late up\nlink set late-far up");
	await_address("10.7.2.1", true);
	for (uint64_t start = now_ms(); !has_joined("late", "239.7.0.1");)
		check(patient(start), "the group was not joined on the new interface");
	a = make_end(.type = IBV_QPT_UD, .address = "10.7.2.1");
	connect_to(a, a);
	shout("239.7.0.1", QKEY);
	hears(early, 0);
	assert_int_equal(leave(early, "239.7.0.1"), 0);
}

TEST(multicast_limits_are_real)
{
	a = make_end(.type = IBV_QPT_UD, .address = HERE_ADDRESS);
	union ibv_gid gid = gid_of("239.7.0.0");
	assert_int_equal(ibv_attach_mcast(make_end(.address = HERE_ADDRESS)->qp, &gid, 0), EINVAL);
	for (int pass = 0; pass < 2; pass++)
		for (int i = 0; i <= limits().max_mcast_grp; i++) {
			gid.raw[14] = (uint8_t)(i >> 8);
			gid.raw[15] = (uint8_t)i;
			int error = (pass ? ibv_detach_mcast : ibv_attach_mcast)(a->qp, &gid, 0);
			check(!error == (i < limits().max_mcast_grp), "group %d gave error %d", i,
			      error);
		}

	int most = limits().max_mcast_qp_attach;
	struct ibv_qp *members[most + 1];
	struct ibv_qp_init_attr_ex attr = {.send_cq = a->send_cq,
					   .recv_cq = a->send_cq,
					   .qp_type = IBV_QPT_UD,
					   .comp_mask = IBV_QP_INIT_ATTR_PD,
					   .pd = pd};
	for (int i = 0; i <= most; i++) {
		members[i] = make_qp(&attr);
		assert_int_equal(ibv_attach_mcast(members[i], &gid, 0), i < most ? 0 : ENOMEM);
	}
	for (int i = 0; i < most; i++)
		assert_int_equal(ibv_detach_mcast(members[i], &gid, 0), 0);
}

TEST(dead_first_address_falls_back_to_the_alternate)
{
	a = make_end(.address = HERE_ADDRESS);
	b = make_end(.address = HERE_ADDRESS);
	a->peer = b;
	connect_to(b, a);

	struct ibv_qp_attr attr = attributes_of(a, IBV_QPS_RTR);
	attr.alt_ah_attr = attr.ah_attr;
	attr.alt_port_num = 1;
	attr.ah_attr = route_between(HERE_ADDRESS, THERE_ADDRESS);
	assert_int_equal(
		ibv_modify_qp(a->qp, &attr, required_mask(IBV_QPT_RC, IBV_QPS_RTR) | IBV_QP_ALT_PATH),
		0);
	move_to(a, IBV_QPS_RTS);
	carries(a);
	raised(IBV_EVENT_PATH_MIG, a->qp);
	carries(b);
}

static void has_path(const struct end *end, const char *address, enum ibv_mig_state state)
{
	union ibv_gid gid = gid_of(address);
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	assert_int_equal(ibv_query_qp(end->qp, &attr, IBV_QP_PATH_MIG_STATE | IBV_QP_AV, &init), 0);
	assert_int_equal(attr.path_mig_state, state);
	assert_memory_equal(&attr.ah_attr.grh.dgid, &gid, sizeof(gid));
}

static void misses_the_alternate(void)
{
	pair(.address = HERE_ADDRESS);
	load_alternate(a, HERE_ADDRESS, THERE_ADDRESS);
	load_alternate(b, HERE_ADDRESS, THERE_ADDRESS);
	carries(a);
	for (int round = 0; round < 2; round++) {
		force_migration(a);
		raised(IBV_EVENT_PATH_MIG_ERR, a->qp);
		carries(a);
		carries(b);
		no_event();
		has_path(a, HERE_ADDRESS, IBV_MIG_ARMED);
		has_path(b, HERE_ADDRESS, IBV_MIG_ARMED);
	}
}

TEST(migration_that_misses_the_alternate_is_an_error_event)
{
	/* The link finds a third path, and then, with that gone, only the one that it left. */
	misses_the_alternate();
	ip("address del fd07::1/64 dev roi-near");
	await_event(IBV_EVENT_GID_CHANGE);
	start_over();
	misses_the_alternate();
}

TEST(two_dead_addresses_are_no_migration)
{
	a = make_end(.address = HERE_ADDRESS);
	a->peer = a;

	struct ibv_qp_attr attr = attributes_of(a, IBV_QPS_RTR);
	attr.ah_attr = route_between(HERE_ADDRESS, "10.8.0.1");
	attr.alt_ah_attr = route_between(HERE_ADDRESS, "10.8.0.2");
	attr.alt_port_num = 1;
	assert_int_equal(
		ibv_modify_qp(a->qp, &attr, required_mask(IBV_QPT_RC, IBV_QPS_RTR) | IBV_QP_ALT_PATH),
		0);
	move_to(a, IBV_QPS_RTS);
	post(a, IBV_WR_SEND, .id = 1);
	failed(a, 1, IBV_WC_RETRY_EXC_ERR);
	no_event();
}

static void *destroy_now(void *qp)
{
	return ibv_destroy_qp(qp) ? qp : NULL;
}

/* Each receive completes at once, as flushed. */
static void flush_receives(struct ibv_qp *qp, int count)
{
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1};
	struct ibv_recv_wr request = {0}, *bad;

	assert_int_equal(ibv_modify_qp(qp, &attr, required_mask(IBV_QPT_RC, IBV_QPS_INIT)), 0);
	attr.qp_state = IBV_QPS_ERR;
	assert_int_equal(ibv_modify_qp(qp, &attr, IBV_QP_STATE), 0);
	for (int i = 0; i < count; i++)
		assert_int_equal(ibv_post_recv(qp, &request, &bad), 0);
}

/* With one port there are 256 numbers, so a queue pair can be made only once another has let go of its
 * own. A crowded send queue makes that one slow to remove its completions. */
TEST(heir_to_a_number_of_the_one_port_keeps_its_completions)
{
	enum { NUMBERS = 256, CROWD = 1 << 18, ROUNDS = 20 };
	struct ibv_cq *crowded = make_cq(CROWD, NULL), *cq = make_cq(4, NULL);
	struct ibv_qp_init_attr attr = {
		.send_cq = crowded, .recv_cq = crowded, .qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}};
	struct ibv_qp *qps[NUMBERS];

	for (int i = 0; i < NUMBERS; i++, attr.recv_cq = cq)
		assert_non_null(qps[i] = ibv_create_qp(pd, &attr));
	flush_receives(qps[0], CROWD);
	for (int round = 0; round < ROUNDS; round++) {
		pthread_t thread;
		void *failure;

		assert_int_equal(pthread_create(&thread, NULL, destroy_now, qps[1]), 0);
		for (uint64_t start = now_ms(); !(qps[1] = ibv_create_qp(pd, &attr));)
			check(patient(start), "no number came free");
		flush_receives(qps[1], 1);
		pthread_join(thread, &failure);
		assert_null(failure);
		expect_completion(cq, 0, IBV_WC_WR_FLUSH_ERR);
	}
	for (int i = 0; i < NUMBERS; i++)
		assert_int_equal(ibv_destroy_qp(qps[i]), 0);
}

static void move_away(void)
{
	char command[64];
	snprintf(command, sizeof(command), "link set roi-far netns %d", getpid());
	/* The helper stays behind, and hands the cable over once this process has moved. */
	FILE *helper = popen("ip -batch -", "w"); /* NOLINT(cert-env33-c) */
	assert_int_equal(unshare(CLONE_NEWNET), 0);
	fprintf(helper, "%s\n", command);
	assert_int_equal(pclose(helper), 0);
	ip("link set lo up\naddress add " THERE_ADDRESS "/24 dev roi-far\nlink set roi-far up");
}

static void fall_silent_when_met(void)
{
	meet();
	catch_up(b);
	ip("address flush dev roi-far");
	meet();
	meet();
}

static void falls_silent(void)
{
	pair_across_of(move_away, fall_silent_when_met, SHAPE(.address = HERE_ADDRESS),
		       SHAPE(.address = THERE_ADDRESS));
	post(a, IBV_WR_RDMA_WRITE, .length = 8);
	done(a, 0);
	landed(b, 0, a, 0, 8);
}

static void fails_in_time(void)
{
	uint64_t start = now_ms();
	failed(a, 1, IBV_WC_RETRY_EXC_ERR);
	failed(a, 2, IBV_WC_WR_FLUSH_ERR);
	/* The peer timeout is 1 s here, and its default of 10 s must not be what ended the wait. */
	assert_in_range(now_ms() - start, 0, 8000);
}

TEST(silent_path_fails_a_new_send)
{
	falls_silent();
	meet();
	meet();
	post(a, IBV_WR_RDMA_READ, .id = 1, .length = 8);
	post(a, IBV_WR_SEND, .id = 2);
	fails_in_time();
}

TEST(silent_path_fails_a_send_that_waits_for_a_receive)
{
	falls_silent();
	post(a, IBV_WR_SEND, .id = 1);
	post(a, IBV_WR_SEND, .id = 2);
	meet();
	meet();
	fails_in_time();
}

MAIN(CASE(addresses_come_and_go_and_keep_their_indexes),
     CASE(an_address_stays_while_one_of_its_prefixes_does), CASE(port_follows_its_interfaces),
     CASE(loopback_is_listed_only_when_there_is_nothing_else), CASE(multicast_reaches_each_member_once),
     CASE(multicast_works_over_ipv6), CASE(multicast_limits_are_real),
     CASE(dead_first_address_falls_back_to_the_alternate),
     CASE(multicast_comes_once_on_two_interfaces_of_a_segment),
     CASE(migration_that_misses_the_alternate_is_an_error_event),
     CASE(two_dead_addresses_are_no_migration),
     CASE(multicast_is_heard_on_an_interface_that_comes_later),
     CASE(heir_to_a_number_of_the_one_port_keeps_its_completions), CASE(silent_path_fails_a_new_send),
     CASE(silent_path_fails_a_send_that_waits_for_a_receive))
