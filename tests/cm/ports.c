/* rdma_cm's ports are its own: apart from TCP's and UDP's, from each other's, and unique on the host.
 */
#include "support.h"

#include "../quiet.h"

#include <dirent.h>
#include <stdlib.h>
#include <sys/un.h>
#include <sys/wait.h>

static int open_socket(int type, bool reuses)
{
	int fd = socket(AF_INET, type, 0);

	assert_ok(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){reuses}, sizeof(int)));
	return fd;
}

/* Gives the port. */
static uint16_t bind_socket(int fd, const char *host, uint16_t port)
{
	union ip address = ip(host, port);

	assert_ok(bind(fd, &address.any, sizeof(address.v4)));
	assert_ok(getsockname(fd, &address.any, &(socklen_t){sizeof(address)}));
	return ntohs(address.v4.sin_port);
}

static void assert_serves_tcp(int listener, uint16_t port)
{
	union ip address = ip("127.0.0.1", port);
	int caller = open_socket(SOCK_STREAM, false);

	assert_ok(connect(caller, &address.any, sizeof(address.v4)));
	assert_true(is_readable(listener, PATIENCE_MS));
	assert_ok(close(accept(listener, NULL, NULL)));
	assert_false(is_readable(listener, 0));
	close(caller);
}

/* From a client that is open already. */
static void join(struct pair *pair, const char *host)
{
	end_resolve(&pair->client, host, port_of(&pair->listener));
	end_add_qp(&pair->client);
	pair_join(pair);
	pass_message(&pair->client, &pair->server);
	assert_int_equal(port_of(&pair->server), port_of(&pair->listener));
	assert_int_equal(ntohs(rdma_get_dst_port(pair->client.id)), port_of(&pair->listener));
	assert_int_equal(ntohs(rdma_get_dst_port(pair->server.id)), port_of(&pair->client));
}

static void assert_serves(const struct end *listener, enum rdma_port_space space, const char *host)
{
	struct pair pair = {.listener = *listener};

	end_open(&pair.client, space);
	join(&pair, host);
	end_close(&pair.client);
	end_close(&pair.server);
}

static void an_id_listens_where_a_tcp_socket_does(void **state)
{
	static const char *const hosts[] = {"127.0.0.1", "0.0.0.0", "::"};

	(void)state;
	for (size_t i = 0; i < sizeof(hosts) / sizeof(hosts[0]); i++) {
		int fd = open_socket(SOCK_STREAM, false);
		uint16_t port = bind_socket(fd, "0.0.0.0", quiet_port());
		struct end listener;

		assert_ok(listen(fd, 8));
		listen_at(&listener, RDMA_PS_TCP, hosts[i], port);
		assert_serves(&listener, RDMA_PS_TCP, "127.0.0.1");
		assert_serves_tcp(fd, port);
		end_close(&listener);
		close(fd);
	}
}

static void a_listener_gives_its_ports_to_the_program(void **state)
{
	(void)state;
	for (int reuses = 0; reuses < 2; reuses++) {
		int tcp = open_socket(SOCK_STREAM, reuses), udp = open_socket(SOCK_DGRAM, reuses);
		struct pair pair = {0};

		listen_at(&pair.listener, RDMA_PS_TCP, "0.0.0.0", 0);
		end_open(&pair.client, RDMA_PS_TCP);
		join(&pair, "127.0.0.1");
		bind_socket(tcp, "0.0.0.0", port_of(&pair.listener));
		assert_ok(listen(tcp, 8));
		bind_socket(udp, "127.0.0.1", port_of(&pair.listener));

		pass_message(&pair.server, &pair.client);
		assert_serves(&pair.listener, RDMA_PS_TCP, "127.0.0.1");
		assert_serves_tcp(tcp, port_of(&pair.listener));
		pair_close(&pair);
		close(tcp);
		close(udp);
	}
}

static int count_descriptors(DIR *descriptors)
{
	int count = 0;

	for (rewinddir(descriptors); readdir(descriptors);)
		count++;
	return count;
}

static void a_child_leaves_its_parents_listener_alone(void **state)
{
	struct end listener;
	int status;

	(void)state;
	listen_at(&listener, RDMA_PS_TCP, "0.0.0.0", quiet_port());

	union ip address = ip("0.0.0.0", port_of(&listener));
	pid_t child = fork_when_quiet();
	if (!child) {
		int fd = socket(AF_INET, SOCK_STREAM, 0);
		DIR *descriptors = opendir("/proc/self/fd");
		int before = descriptors ? count_descriptors(descriptors) : 0;

		_exit(!descriptors || bind(fd, &address.any, sizeof(address.v4)) == 0 ||
		      errno != EADDRINUSE || count_descriptors(descriptors) != before);
	}
	assert_int_equal(waitpid(child, &status, 0), child);
	assert_int_equal(status, 0);
	assert_serves(&listener, RDMA_PS_TCP, "127.0.0.1");
	end_close(&listener);
}

static void a_socket_that_was_bound_first_may_listen_last(void **state)
{
	int fd = open_socket(SOCK_STREAM, true);
	uint16_t port = bind_socket(fd, "127.0.0.1", quiet_port());
	struct end listener;

	(void)state;
	listen_at(&listener, RDMA_PS_TCP, "127.0.0.1", port);
	assert_ok(listen(fd, 8));
	assert_serves(&listener, RDMA_PS_TCP, "127.0.0.1");
	assert_serves_tcp(fd, port);

	union ip address = ip("127.0.0.1", port);
	int second = open_socket(SOCK_STREAM, false);
	assert_fails(bind(second, &address.any, sizeof(address.v4)), EADDRINUSE);
	close(second);
	close(fd);
	end_close(&listener);
}

static void each_port_space_has_every_number(void **state)
{
	struct end tcp, udp, ib, ipoib, second;

	(void)state;
	listen_at(&udp, RDMA_PS_UDP, "127.0.0.1", quiet_port());
	listen_at(&ipoib, RDMA_PS_IPOIB, "127.0.0.1", port_of(&udp));
	listen_at(&tcp, RDMA_PS_TCP, "127.0.0.1", port_of(&udp));
	listen_at(&ib, RDMA_PS_IB, "127.0.0.1", port_of(&udp));
	assert_int_equal(open_bound(&second, RDMA_PS_IB, "127.0.0.1", port_of(&udp), false),
			 EADDRINUSE);
	assert_serves(&tcp, RDMA_PS_TCP, "127.0.0.1");
	assert_serves(&ib, RDMA_PS_IB, "127.0.0.1");
	end_close(&second);
	end_close(&ib);
	end_close(&tcp);
	end_close(&ipoib);
	end_close(&udp);
}

static void addresses_clash_as_in_the_kernel(void **state)
{
	static const struct {
		const char *first, *second;
		bool overlap;
	} rows[] = {
		{"127.0.0.1", "127.0.0.1", true}, {"127.0.0.1", "127.0.0.2", false},
		{"127.0.0.1", "0.0.0.0", true},	  {"0.0.0.0", "127.0.0.2", true},
		{"0.0.0.0", "0.0.0.0", true},	  {"::", "127.0.0.1", true},
		{"127.0.0.1", "::", true},	  {"::1", "::", true},
		{"::1", "127.0.0.1", false},
	};
	struct end first, second;

	(void)state;
	uint16_t port = quiet_port();
	for (size_t i = 0; i < sizeof(rows) / sizeof(rows[0]); i++) {
		for (int reuse = 0; reuse < 4; reuse++) {
			assert_int_equal(
				open_bound(&first, RDMA_PS_TCP, rows[i].first, port, reuse & 1), 0);
			assert_int_equal(
				open_bound(&second, RDMA_PS_TCP, rows[i].second, port, reuse & 2),
				rows[i].overlap && reuse != 3 ? EADDRINUSE : 0);
			end_close(&first);
			end_close(&second);
		}
	}
}

static void a_source_port_serves_two_connections(void **state)
{
	struct pair one = {0}, two = {0};

	(void)state;
	listen_at(&one.listener, RDMA_PS_TCP, "127.0.0.1", 0);
	two.listener = one.listener;
	assert_int_equal(open_bound(&one.client, RDMA_PS_TCP, "127.0.0.1", quiet_port(), true), 0);
	join(&one, "127.0.0.1");
	assert_int_equal(open_bound(&two.client, RDMA_PS_TCP, "127.0.0.1", port_of(&one.client), true),
			 0);
	join(&two, "127.0.0.1");
	pass_message(&one.server, &one.client);
	end_close(&two.client);
	end_close(&two.server);
	pair_close(&one);
}

static void a_connected_id_keeps_its_source_port(void **state)
{
	struct pair pair;
	struct end other;

	(void)state;
	pair_connect(&pair);
	uint16_t port = port_of(&pair.client);
	assert_int_equal(open_bound(&other, RDMA_PS_TCP, "127.0.0.1", port, false), EADDRINUSE);
	end_close(&other);
	pair_close(&pair);
}

static void no_two_ids_are_given_one_port(void **state)
{
	enum { IDS = 500 };
	struct rdma_cm_id *ids[IDS];
	bool *is_given = calloc(UINT16_MAX + 1, sizeof(bool));

	(void)state;
	struct rdma_event_channel *channel = rdma_create_event_channel();
	for (int i = 0; i < IDS; i++) {
		union ip address = ip(i % 2 ? "127.0.0.1" : "127.0.0.2", 0);

		assert_ok(rdma_create_id(channel, &ids[i], NULL, RDMA_PS_TCP));
		assert_ok(rdma_bind_addr(ids[i], &address.any));
		assert_false(is_given[rdma_get_src_port(ids[i])]);
		is_given[rdma_get_src_port(ids[i])] = true;
	}
	for (int i = 0; i < IDS; i++)
		assert_ok(rdma_destroy_id(ids[i]));
	rdma_destroy_event_channel(channel);
	free(is_given);
}

static void thousands_of_connections_take_few_descriptors(void **state)
{
	enum { CONNECTIONS = 2000 };
	static struct rdma_cm_id *ids[2 * CONNECTIONS];
	struct pair pair;

	(void)state;
	pair_connect(&pair);

	union ip address = ip("127.0.0.1", port_of(&pair.listener));
	DIR *descriptors = opendir("/proc/self/fd");
	int before = count_descriptors(descriptors);

	for (struct rdma_cm_id **id = ids; id < ids + 2 * CONNECTIONS; id += 2) {
		assert_ok(rdma_create_id(pair.client.channel, id, NULL, RDMA_PS_TCP));
		assert_ok(rdma_resolve_addr(*id, NULL, &address.any, PATIENCE_MS));
		expect(&pair.client, RDMA_CM_EVENT_ADDR_RESOLVED);
		assert_ok(rdma_resolve_route(*id, PATIENCE_MS));
		expect(&pair.client, RDMA_CM_EVENT_ROUTE_RESOLVED);
		assert_ok(rdma_connect(*id, &(struct rdma_conn_param){0}));
		id[1] = expect(&pair.listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;
		assert_ok(rdma_accept(id[1], &(struct rdma_conn_param){0}));
		expect(&pair.client, RDMA_CM_EVENT_CONNECT_RESPONSE);
		assert_ok(rdma_establish(*id));
		expect(&pair.listener, RDMA_CM_EVENT_ESTABLISHED);
	}
	assert_in_range(count_descriptors(descriptors), 0, before + CONNECTIONS / 10);
	closedir(descriptors);
	for (int i = 0; i < 2 * CONNECTIONS; i++)
		assert_ok(rdma_destroy_id(ids[i]));
	pair_close(&pair);
}

/* As another process with many ids would take it; docs/wire.md has the name. */
static int take_block_around(uint16_t port)
{
	struct sockaddr_un name = {.sun_family = AF_UNIX};
	int length = snprintf(name.sun_path + 1, sizeof(name.sun_path) - 1, "roi-port/06/%d/whole/100",
			      port - port % 256);
	int fd = socket(AF_UNIX, SOCK_DGRAM, 0);

	if (bind(fd, (struct sockaddr *)&name, offsetof(struct sockaddr_un, sun_path) + 1 + length))
		assert_int_equal(errno, EADDRINUSE);
	return fd;
}

/* So many that roi claims their ports in blocks. */
enum { MANY_IDS = 40 };

/* Returns one whose block outlasts it. */
static struct end *open_many(struct end ends[MANY_IDS])
{
	struct end *last = &ends[MANY_IDS - 1];

	for (int i = 0; i < MANY_IDS; i++)
		assert_int_equal(open_bound(&ends[i], RDMA_PS_TCP, "127.0.0.1", 0, false), 0);
	while (port_of(last) / 16 != port_of(last - 1) / 16)
		assert_ptr_not_equal(--last, ends);
	return last;
}

static void close_many(struct end ends[MANY_IDS])
{
	for (int i = 0; i < MANY_IDS; i++)
		end_close(&ends[i]);
}

static void chosen_ports_are_held_while_they_are_used(void **state)
{
	struct end ends[MANY_IDS], other;
	int status;

	(void)state;

	struct end *last = open_many(ends);
	uint16_t port = port_of(last);
	pid_t child = fork_when_quiet();

	if (!child)
		_exit(open_bound(&other, RDMA_PS_TCP, "127.0.0.1", port, false));
	assert_int_equal(waitpid(child, &status, 0), child);
	assert_true(WIFEXITED(status) && WEXITSTATUS(status) == EADDRINUSE);
	assert_int_equal(open_bound(&other, RDMA_PS_TCP, "0.0.0.0", port, false), EADDRINUSE);
	end_close(&other);
	end_close(last);
	assert_int_equal(open_bound(last, RDMA_PS_TCP, "127.0.0.1", port, false), 0);
	for (int i = 0; i < MANY_IDS; i++) {
		assert_int_equal(open_bound(&other, RDMA_PS_TCP, "127.0.0.2", 0, false), 0);
		assert_int_not_equal(port_of(&other), port);
		end_close(&other);
	}
	close_many(ends);
}

static void a_freed_port_is_bound_again_under_a_later_block(void **state)
{
	(void)state;
	for (int listens = 0; listens < 2; listens++) {
		struct end ends[MANY_IDS], other, *last = open_many(ends);
		uint16_t port = port_of(last);
		int block = take_block_around(port);

		if (listens)
			assert_ok(rdma_listen(last->id, 0));
		for (int shares = 0; shares < 2; shares++) {
			end_close(last);
			assert_int_equal(open_bound(last, RDMA_PS_TCP, "127.0.0.1", port, shares), 0);
			assert_int_equal(open_bound(&other, RDMA_PS_TCP, "127.0.0.1", port, shares),
					 shares ? 0 : EADDRINUSE);
			end_close(&other);
		}
		close(block);
		close_many(ends);
	}
}

static void an_id_may_listen_though_a_block_has_been_taken_around_it(void **state)
{
	(void)state;
	for (int shares = 0; shares < 2; shares++) {
		struct end listener;

		assert_int_equal(open_bound(&listener, RDMA_PS_TCP, "127.0.0.1", 0, shares), 0);

		int block = take_block_around(port_of(&listener));

		assert_ok(rdma_listen(listener.id, 0));
		close(block);
		assert_serves(&listener, RDMA_PS_TCP, "127.0.0.1");
		end_close(&listener);
	}
}

int test_ports(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(an_id_listens_where_a_tcp_socket_does),
		cmocka_unit_test(a_listener_gives_its_ports_to_the_program),
		cmocka_unit_test(a_child_leaves_its_parents_listener_alone),
		cmocka_unit_test(a_socket_that_was_bound_first_may_listen_last),
		cmocka_unit_test(each_port_space_has_every_number),
		cmocka_unit_test(addresses_clash_as_in_the_kernel),
		cmocka_unit_test(a_source_port_serves_two_connections),
		cmocka_unit_test(a_connected_id_keeps_its_source_port),
		cmocka_unit_test(no_two_ids_are_given_one_port),
		cmocka_unit_test(chosen_ports_are_held_while_they_are_used),
		cmocka_unit_test(a_freed_port_is_bound_again_under_a_later_block),
		cmocka_unit_test(an_id_may_listen_though_a_block_has_been_taken_around_it),
		cmocka_unit_test(thousands_of_connections_take_few_descriptors),
	};

	return cmocka_run_group_tests_name("ports", tests, NULL, NULL);
}
