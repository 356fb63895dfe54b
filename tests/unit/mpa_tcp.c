/* Ports, dialling and closing, on real sockets over loopback. */
#include "link/stripe.h"
#include "mpa_support.h"

#include <poll.h>
#include <unistd.h>

enum { PATIENCE_MS = 20000 };

static struct link_place loopback(uint16_t port)
{
	return (struct link_place){.local.v4 = {.sin_family = AF_INET,
						.sin_port = htons(port),
						.sin_addr.s_addr = htonl(INADDR_LOOPBACK)}};
}

static struct link_port *open_port(struct link_place place)
{
	struct link_port *port;

	assert_int_equal(link_port_open(&place, &port), ROI_OK);
	return port;
}

static uint16_t number_of(const struct link_port *port)
{
	return address_port(link_port_address(port));
}

static struct link *dial(uint16_t port, struct link_port *from, uint64_t patience)
{
	union address peer = loopback(port).local;
	struct link *link;

	assert_int_equal(link_dial(&(struct link_place){0}, from, &peer, &first_call, patience, &link),
			 ROI_OK);
	return link;
}

/* Waits, as an owner would, for what either link or the listener asks. Any of them may be absent. */
static void await(struct link *a, struct link *b, int listener)
{
	struct link *links[] = {a, b};
	struct pollfd fds[] = {{.fd = -1}, {.fd = -1}, {.fd = listener, .events = POLLIN}};
	uint64_t now = clock_now(), deadline = 0;

	for (int i = 0; i < 2; i++) {
		if (!links[i])
			continue;
		fds[i] = (struct pollfd){.fd = links[i]->fd, .events = (short)links[i]->events};
		deadline = earlier_deadline(deadline, links[i]->deadline);
	}

	int timeout = deadline ? (int)((MAX(deadline, now) - now) / MILLISECOND) + 1 : PATIENCE_MS;

	assert_true(poll(fds, 3, timeout) > 0 || deadline);
	for (int i = 0; i < 2; i++)
		if (links[i])
			links[i]->ops->on_event(links[i], (uint32_t)fds[i].revents, clock_now());
}

static enum link_step settle(struct link **link)
{
	enum link_step result;

	while ((result = step(link)) == LINK_STEP_PENDING)
		await(*link, NULL, -1);
	return result;
}

/* Runs both ends until the dialling one's request has come. */
static struct link *take_call(struct link_port *port, struct link **dialler)
{
	struct link *link = NULL;
	int listener;

	assert_int_equal(link_port_listen(port, &listener), ROI_OK);
	for (;; await(*dialler, link, link ? -1 : listener)) {
		assert_int_equal(step(dialler), LINK_STEP_PENDING);
		link = link ? link : link_port_accept(port);
		if (link && step(&link) == LINK_STEP_REQUESTED)
			return link;
	}
}

static void complete(struct link **dialler, struct link **taker)
{
	(*taker)->ops->answer(*taker, &welcome, true);
	for (;;) {
		bool dialling = step(dialler) == LINK_STEP_PENDING,
		     taking = step(taker) == LINK_STEP_PENDING;

		if (!dialling && !taking)
			return;
		await(dialling ? *dialler : NULL, taking ? *taker : NULL, -1);
	}
}

static void expect_to_carry(struct link *from, struct link *to)
{
	struct arrival arrival;
	enum link_result result;

	assert_int_equal(send_bytes(from, "ping", 4, 0), LINK_DONE);
	assert_int_equal(from->ops->flush(from), LINK_DONE);
	while ((result = receive(to, &arrival)) == LINK_AGAIN)
		await(to, NULL, -1);
	assert_int_equal(result, LINK_DONE);
	assert_memory_equal(arrival.payload, "ping", 4);
}

/* `b` closes first. */
static void destroy_both(struct link *a, struct link *b)
{
	b->ops->destroy(b);
	a->ops->destroy(a);
}

static int set_up(void **state)
{
	(void)state;
	configure(PROFILE_ROCE, TRISTATE_AUTO);
	return 0;
}

static void a_bound_port_is_reserved_and_a_listener_restarts_at_once(void **state)
{
	struct link_port *port = open_port(loopback(0)), *other;
	struct link_place place = loopback(number_of(port)), shared = place;

	(void)state;
	shared.share_port = true;
	for (int life = 0; life < 3; life++) {
		assert_int_equal(link_port_open(&place, &other), ROI_ADDRESS_IN_USE);
		assert_int_equal(link_port_open(&shared, &other), ROI_ADDRESS_IN_USE);

		struct link *dialler = dial(number_of(port), NULL, SECOND);
		struct link *taker = take_call(port, &dialler);

		complete(&dialler, &taker);
		assert_int_equal(link_port_open(&shared, &other), ROI_ADDRESS_IN_USE);
		destroy_both(dialler, taker);
		link_port_close(port);
		port = open_port(place);
	}
	link_port_close(port);
	port = open_port(shared);
	link_port_close(open_port(shared));
	link_port_close(port);
}

static void a_refusal_is_retried_only_while_patience_lasts(void **state)
{
	struct link_port *port = open_port(loopback(0)), *from = open_port(loopback(0));
	uint16_t source = number_of(from);
	uint64_t start = clock_now();
	struct link *dialler = dial(number_of(port), NULL, 20 * MILLISECOND);

	(void)state;
	assert_int_equal(settle(&dialler), LINK_STEP_FAILED);
	assert_int_equal(dialler->failure->status, ROI_REFUSED);
	assert_true(clock_now() - start >= 20 * MILLISECOND);
	dialler->ops->destroy(dialler);

	dialler = dial(number_of(port), from, 60 * SECOND);
	while (step(&dialler) == LINK_STEP_PENDING && dialler->fd >= 0)
		await(dialler, NULL, -1);

	struct link *taker = take_call(port, &dialler);

	complete(&dialler, &taker);
	assert_int_equal(address_port(&taker->peer), source);
	assert_false(mpa_of(dialler)->out.flow.crc);
	expect_to_carry(taker, dialler);
	destroy_both(dialler, taker);
	link_port_close(port);
}

/* Takes a call's Request, and closes without a word. */
static struct mpa_frame ignore_request(int listener, struct link **dialler)
{
	uint8_t bytes[MPA_MAX_FRAME];
	struct mpa_frame request;
	size_t size;
	ssize_t got = -1;
	int fd = -1;

	for (;; await(*dialler, NULL, fd < 0 ? listener : fd)) {
		assert_int_equal(step(dialler), LINK_STEP_PENDING);
		fd = fd < 0 ? accept4(listener, NULL, NULL, SOCK_NONBLOCK) : fd;
		if (fd >= 0 && (got = read(fd, bytes, sizeof bytes)) > 0)
			break;
	}
	close(fd);
	assert_int_equal(mpa_decode(bytes, (size_t)got, MPA_REQUEST, &request, &size), MPA_WHOLE);
	return request;
}

static void an_unanswered_request_is_tried_again_more_plainly(void **state)
{
	struct link_port *port = open_port(loopback(0));
	struct link *dialler = dial(number_of(port), open_port(loopback(0)), SECOND);
	int listener;

	(void)state;
	assert_int_equal(link_port_listen(port, &listener), ROI_OK);
	for (int attempt = 0; attempt < 3; attempt++) {
		struct mpa_frame request = ignore_request(listener, &dialler);

		assert_int_equal(request.flags & MPA_ROI_MASK, attempt == 0 ? MPA_ROI_OFFER : 0);
		assert_int_equal(request.revision, attempt < 2 ? 2 : 1);
	}
	assert_int_equal(settle(&dialler), LINK_STEP_FAILED);
	assert_non_null(strstr(dialler->failure->cause, "without answering"));
	dialler->ops->destroy(dialler);
	link_port_close(port);
}

static void an_ipv6_wildcard_takes_ipv4_peers(void **state)
{
	struct link_place place = {.local.v6.sin6_family = AF_INET6};
	struct link_port *port;

	(void)state;
	if (link_port_open(&place, &port) != ROI_OK)
		skip(); /* the kernel has no IPv6 */

	struct link *dialler = dial(number_of(port), open_port(place), SECOND);
	struct link *taker = take_call(port, &dialler);

	assert_int_equal(taker->peer.any.sa_family, AF_INET);
	destroy_both(dialler, taker);
	link_port_close(port);
}

static void expect_finishing_to_lose_nothing(bool is_striped)
{
	static uint8_t block[8000];
	struct link_port *port = open_port(loopback(0));
	struct link *sender = dial(number_of(port), NULL, SECOND), *receiver = take_call(port, &sender);
	struct arrival arrival;
	enum link_result result;
	unsigned pending = 0;

	complete(&sender, &receiver);
	sender = is_striped ? stripe_wrap(sender) : sender;
	while (send_bytes(sender, block, sizeof block, 0) == LINK_DONE)
		pending++;
	/* More than the kernel will take yet. A process that is leaving waits while this shows. */
	for (size_t bytes = 0; bytes < 8 << 20; bytes += sizeof block, pending++)
		assert_int_equal(send_bytes(sender, block, sizeof block, LINK_SEND_FORCE), LINK_DONE);
	assert_int_equal(sender->ops->finish(sender), LINK_AGAIN);
	assert_true(sender->events & EPOLLOUT);
	/* Input that is never read would turn a plain close into a reset. */
	send_bytes(receiver, block, sizeof block, 0);
	receiver->ops->flush(receiver);
	while ((result = receive(receiver, &arrival)) != LINK_BROKEN) {
		pending -= result == LINK_DONE;
		if (sender && sender->ops->finish(sender) == LINK_DONE) {
			sender->ops->destroy(sender);
			sender = NULL;
		}
		if (result == LINK_AGAIN)
			await(sender, receiver, -1);
	}
	assert_int_equal(pending, 0);
	assert_int_equal(receiver->failure->status, ROI_OK);
	if (sender)
		sender->ops->destroy(sender);
	/* Nor does writing to a closed peer raise SIGPIPE. */
	while (send_bytes(receiver, block, sizeof block, 0) != LINK_BROKEN)
		continue;
	receiver->ops->destroy(receiver);
	link_port_close(port);
}

static void finishing_loses_nothing(void **state)
{
	(void)state;
	expect_finishing_to_lose_nothing(false);
	expect_finishing_to_lose_nothing(true);
}

static void a_loop_receives_what_it_sends(void **state)
{
	struct link *link;

	(void)state;
	assert_int_equal(link_open_loop(&link), ROI_OK);
	assert_int_equal(settle(&link), LINK_STEP_READY);
	assert_true(link->extended);
	expect_to_carry(link, link);
	link->ops->destroy(link);
}

/* Connects ends with different link settings. Gives the link's name, or the dialling end's failure. */
static void expect_link(enum link_choice dialling, enum link_choice taking, const char *outcome)
{
	struct settings *chosen = configure(PROFILE_ROCE, TRISTATE_AUTO);
	struct link_port *port = open_port(loopback(0));

	chosen->link = dialling;

	struct link *dialler = dial(number_of(port), NULL, SECOND), *taker = take_call(port, &dialler);

	chosen->link = taking;
	taker->ops->answer(taker, &welcome, true);
	settle(&taker);
	chosen->link = dialling;
	if (settle(&dialler) == LINK_STEP_READY) {
		assert_string_equal(dialler->ops->name, outcome);
		assert_string_equal(taker->ops->name, outcome);
		assert_true(taker->is_carrier && address_port(&dialler->peer) == number_of(port));
		expect_to_carry(dialler, taker);
	} else {
		assert_int_equal(dialler->failure->status, ROI_NOT_SUPPORTED);
		assert_non_null(strstr(dialler->failure->cause, outcome));
	}
	destroy_both(dialler, taker);
	link_port_close(port);
}

static void the_link_setting_is_obeyed_or_the_connection_fails(void **state)
{
	(void)state;
	expect_link(LINK_AUTO, LINK_AUTO, "shm");
	expect_link(LINK_SHM, LINK_AUTO, "shm");
	expect_link(LINK_AUTO, LINK_TCP, "tcp");
	expect_link(LINK_TCP, LINK_AUTO, "tcp");
	expect_link(LINK_SHM, LINK_TCP, "set to another link");
	expect_link(LINK_TCP, LINK_SHM, "only the shm link");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup(a_bound_port_is_reserved_and_a_listener_restarts_at_once,
				       set_up),
		cmocka_unit_test_setup(a_refusal_is_retried_only_while_patience_lasts, set_up),
		cmocka_unit_test_setup(an_unanswered_request_is_tried_again_more_plainly, set_up),
		cmocka_unit_test_setup(an_ipv6_wildcard_takes_ipv4_peers, set_up),
		cmocka_unit_test_setup(finishing_loses_nothing, set_up),
		cmocka_unit_test_setup(a_loop_receives_what_it_sends, set_up),
		cmocka_unit_test_setup(the_link_setting_is_obeyed_or_the_connection_fails, set_up),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
