/* The limits under any software RDMA: what the kernel and memory allow with no protocol at all.
 *
 *   floor TEST SIZE ROUNDS            the server
 *   floor TEST SIZE ROUNDS ADDRESS    the client, which prints the result
 *
 * A latency is printed as the median and the 99th percentile of one-way microseconds, and a bandwidth
 * as messages a second. The tests that spin on memory move one word, whatever SIZE is. */
#include "bare.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>

static struct run run;
static int stream;
static _Atomic uint64_t *landed, *peers_word;

static struct whereabouts {
	pid_t pid;
	int page;
	void *buffer, *landed;
} peer;

static void send_all(const void *bytes, size_t length)
{
	if (send(stream, bytes, length, MSG_NOSIGNAL) != (ssize_t)length)
		err(EXIT_FAILURE, "send");
}

static void spin_for(void *bytes, size_t length)
{
	for (size_t have = 0; have < length;) {
		ssize_t got = recv(stream, (char *)bytes + have, length - have, MSG_DONTWAIT);

		if (got > 0)
			have += (size_t)got;
		else if (got == 0 || errno != EAGAIN)
			errx(EXIT_FAILURE, "the other end has gone");
	}
}

static void open_stream(const char *address)
{
	struct sockaddr_in at = {.sin_family = AF_INET, .sin_port = htons(PORT)};
	int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;

	setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
	/* BBR would pace the sender, and goes on doing so if it is replaced after connecting. */
	setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
	if (address && inet_pton(AF_INET, address, &at.sin_addr) != 1)
		errx(EXIT_FAILURE, "%s is not an IPv4 address", address);
	if (address ? connect(fd, (void *)&at, sizeof(at))
		    : bind(fd, (void *)&at, sizeof(at)) || listen(fd, 1))
		err(EXIT_FAILURE, "port %d", PORT);
	stream = address ? fd : accept(fd, NULL, NULL);
	setsockopt(stream, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

static void meet(void)
{
	char mark = 0;

	send_all(&mark, sizeof(mark));
	spin_for(&mark, sizeof(mark));
}

static void *map_word(int page)
{
	void *word = mmap(NULL, sizeof(*landed), PROT_READ | PROT_WRITE, MAP_SHARED, page, 0);

	if (word == MAP_FAILED || ftruncate(page, sizeof(*landed)))
		err(EXIT_FAILURE, "cannot share a page");
	return word;
}

static void share_memory(int page)
{
	struct whereabouts self = {getpid(), page, run.buffer, (void *)landed};
	char path[64];

	send_all(&self, sizeof(self));
	spin_for(&peer, sizeof(peer));
	prctl(PR_SET_PTRACER, peer.pid); /* for Yama; without Yama it fails, and is not needed */
	snprintf(path, sizeof(path), "/proc/%d/fd/%d", peer.pid, peer.page);
	peers_word = map_word(open(path, O_RDWR));
}

static void copy_to_peer(void *to, void *from, size_t length)
{
	struct iovec local = {from, length}, remote = {to, length};

	if (process_vm_writev(peer.pid, &local, 1, &remote, 1, 0) != (ssize_t)length)
		err(EXIT_FAILURE, "process_vm_writev");
}

/* Places incoming words while the main thread spins on memory, as at the target of an RDMA Write. */
static void *place_words(void *unused)
{
	struct epoll_event event = {.events = EPOLLIN};
	int poller = epoll_create1(0);

	epoll_ctl(poller, EPOLL_CTL_ADD, stream, &event);
	for (uint64_t word = 0; word < run.rounds; *landed = word) {
		epoll_wait(poller, &event, 1, -1);
		spin_for(&word, sizeof(word));
	}
	return unused;
}

static void send_buffer(uint64_t round)
{
	(void)round;
	send_all(run.buffer, run.size);
}

static void receive_buffer(uint64_t round)
{
	(void)round;
	spin_for(run.buffer, run.size);
}

static void sleep_for_buffer(uint64_t round)
{
	poll(&(struct pollfd){stream, POLLIN, 0}, 1, -1);
	receive_buffer(round);
}

static void copy_buffer(uint64_t round)
{
	(void)round;
	copy_to_peer(peer.buffer, run.buffer, run.size);
}

static void send_word(uint64_t round)
{
	send_all(&round, sizeof(round));
}

static void copy_word(uint64_t round)
{
	copy_to_peer(peer.landed, &round, sizeof(round));
}

static void store_word(uint64_t round)
{
	atomic_store_explicit(peers_word, round, memory_order_release);
}

static void watch_word(uint64_t round)
{
	while (*landed != round)
		continue;
}

struct test {
	const char *name;
	void (*run)(const struct test *test);
	void (*put)(uint64_t round);
	void (*take)(uint64_t round);
	bool shares_memory;
};

static int by_value(const void *a, const void *b)
{
	double left = *(const double *)a, right = *(const double *)b;

	return (left > right) - (left < right);
}

static void ping(const struct test *test)
{
	double *took = allocate(run.rounds * sizeof(*took)), start = now();

	for (uint64_t round = 1; round <= run.rounds; round++) {
		test->put(round);
		test->take(round);
		double end = now();
		took[round - 1] = (end - start) * 1e6 / 2;
		start = end;
	}
	qsort(took, run.rounds, sizeof(*took), by_value);
	printf("%.3f %.3f\n", took[run.rounds / 2], took[run.rounds * 99 / 100]);
	free(took);
}

static void pong(const struct test *test)
{
	for (uint64_t round = 1; round <= run.rounds; round++) {
		test->take(round);
		test->put(round);
	}
}

static void ping_pong(const struct test *test)
{
	(run.address ? ping : pong)(test);
}

static void ping_pong_through_thread(const struct test *test)
{
	pthread_t placer;

	if (pthread_create(&placer, NULL, place_words, NULL))
		errx(EXIT_FAILURE, "cannot start a thread");
	ping_pong(test);
	pthread_join(placer, NULL);
}

static void flood(const struct test *test)
{
	void (*step)(uint64_t round) = run.address ? test->put : test->take;
	double start = now();

	for (uint64_t round = 1; step && round <= run.rounds; round++)
		step(round);
	meet();
	report_rate(&run, start);
}

static const struct test tests[] = {
	{"tcp-lat", ping_pong, send_buffer, receive_buffer, false},
	{"tcp-sleep-lat", ping_pong, send_buffer, sleep_for_buffer, false},
	{"tcp-thread-lat", ping_pong_through_thread, send_word, watch_word, false},
	{"memory-lat", ping_pong, store_word, watch_word, true},
	{"cma-lat", ping_pong, copy_word, watch_word, true},
	{"tcp-bw", flood, send_buffer, receive_buffer, false},
	{"cma-bw", flood, copy_buffer, NULL, true},
};

static const struct test *test_named(const char *name)
{
	for (size_t i = 0; i < sizeof(tests) / sizeof(*tests); i++)
		if (!strcmp(tests[i].name, name))
			return &tests[i];
	return NULL;
}

int main(int count, char **arguments)
{
	const struct test *test = count > 1 ? test_named(arguments[1]) : NULL;

	run = start_run(test ? count - 2 : 0, arguments + 2,
			"floor tcp-lat|tcp-sleep-lat|tcp-thread-lat|memory-lat|cma-lat|tcp-bw|cma-bw");

	int page = memfd_create("word", 0);

	landed = map_word(page);
	open_stream(run.address);
	if (test->shares_memory)
		share_memory(page);
	meet();
	test->run(test);
	return EXIT_SUCCESS;
}
