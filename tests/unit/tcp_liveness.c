/* The TCP stream tells a dead host from a program that has stopped reading. */
#include "base/clock.h"
#include "base/fd.h"
#include "base/settings.h"
#include "stream/tcp.h"

#include "seeded.h"

#include <errno.h>
#include <linux/filter.h>
#include <netinet/tcp.h>
#include <poll.h>

enum { TIMEOUT_MS = 300, REVIEW_MS = 20, PATIENCE_MS = 20000 };

static struct stream *near, *far;

static void await(int fd, short events)
{
	assert_int_equal(poll(&(struct pollfd){.fd = fd, .events = events}, 1, PATIENCE_MS), 1);
}

static int connect_ends(void **state)
{
	struct stream_route route = {
		.peer.v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)}};
	int listener;

	(void)state;
	((struct settings *)settings())->peer_timeout_ms = TIMEOUT_MS;
	assert_int_equal(tcp_bind(0, &route.peer, 0, &listener), ROI_OK);
	assert_int_equal(tcp_listen(listener, &route.peer, 0), ROI_OK);
	assert_int_equal(stream_dial(&route, &near), ROI_OK);
	await(listener, POLLIN);
	far = stream_accept(listener);
	fd_close(listener);
	await(near->fd, POLLOUT);
	assert_int_equal(near->ops->open(near), 0);
	assert_true(near->within_host);
	near->within_host = false;
	return 0;
}

static int close_ends(void **state)
{
	(void)state;
	near->ops->close(near, true);
	far->ops->close(far, true);
	return 0;
}

/* The far socket drops every packet from now on. */
static void silence_far_host(void)
{
	struct sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
	struct sock_fprog program = {1, &drop};

	if (setsockopt(far->fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program) != 0)
		skip(); /* this system does not let us filter our own socket */
}

static bool write_block(void)
{
	static uint8_t block[1 << 16];

	return near->ops->write(near, &(struct iovec){block, sizeof block}, 1, 0) > 0;
}

/* False if the stream asks for no more reviews within that time. */
static bool review_for(uint64_t milliseconds)
{
	for (uint64_t end = clock_now() + milliseconds * MILLISECOND; clock_now() < end;) {
		if (!near->ops->check_health(near, clock_now()))
			return false;
		poll(NULL, 0, REVIEW_MS);
	}
	return true;
}

static void expect_death(void)
{
	uint64_t start = clock_now();
	uint8_t byte;

	assert_false(review_for(PATIENCE_MS));
	assert_true(clock_now() - start >= TIMEOUT_MS * MILLISECOND);
	await(near->fd, POLLIN);
	assert_int_equal(near->ops->read(near, &(struct iovec){&byte, 1}, 1), STREAM_FAILED);
	assert_int_equal(near->error, ETIMEDOUT);
}

static void unanswered_data_means_a_dead_host(void **state)
{
	(void)state;
	assert_false(review_for(REVIEW_MS));
	silence_far_host();
	assert_true(write_block());
	expect_death();
}

static void a_closed_window_is_not_death_until_probes_go_unanswered(void **state)
{
	(void)state;
	while (write_block())
		continue;
	assert_true(review_for(4 * TIMEOUT_MS));
	silence_far_host();
	expect_death();
}

/* Linux answers at most one window probe in 500 ms, and so skips the second. */
static void a_skipped_window_probe_is_not_silence(void **state)
{
	(void)state;
	for (int ms = 0; ms < 1300; ms += REVIEW_MS) {
		while (write_block())
			continue;
		near->ops->check_health(near, clock_now());
		assert_true(near->silence < 400 * MILLISECOND);
		poll(NULL, 0, REVIEW_MS);
	}
}

/* BBR leaves its pacing on if it has the connection even for a moment. */
static void bbr_never_has_a_connection_within_a_host(void **state)
{
	struct stream_route route = {
		.peer.v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)}};
	struct stream *dialled;
	char name[16] = "";
	int listener;

	(void)state;
	assert_int_equal(tcp_bind(0, &route.peer, 0, &listener), ROI_OK);
	assert_int_equal(tcp_listen(listener, &route.peer, 0), ROI_OK);
	assert_int_equal(stream_dial(&route, &dialled), ROI_OK);
	await(listener, POLLIN);

	int accepted = FD_OWN(accept4(listener, NULL, NULL, SOCK_CLOEXEC));

	assert_int_equal(getsockopt(accepted, IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){15}), 0);
	assert_string_not_equal(name, "bbr");
	dialled->ops->close(dialled, true);
	fd_close(accepted);
	fd_close(listener);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(unanswered_data_means_a_dead_host, connect_ends,
						close_ends),
		cmocka_unit_test_setup_teardown(a_closed_window_is_not_death_until_probes_go_unanswered,
						connect_ends, close_ends),
		cmocka_unit_test_setup_teardown(a_skipped_window_probe_is_not_silence, connect_ends,
						close_ends),
		cmocka_unit_test(bbr_never_has_a_connection_within_a_host),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
