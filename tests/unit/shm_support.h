/* What the tests of the shared-memory link have in common. */
#ifndef ROI_TESTS_SHM_SUPPORT_H
#define ROI_TESTS_SHM_SUPPORT_H

#include "base/clock.h"
#include "link/shm/layout.h"
#include "link/shm/shm.h"

#include <poll.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

enum { PATIENCE_MS = 20000, CANNOT_RUN = 77 };

/* For child processes, where cmocka's assertions would go on with the next test. */
#define REQUIRE(condition)     \
	((condition) ? (void)0 \
		     : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), _exit(1)))

static inline uint32_t next_random(uint64_t *seed)
{
	*seed = *seed * 6364136223846793005U + 1442695040888963407U;
	return (uint32_t)(*seed >> 33);
}

/* Lengths of every order of magnitude. */
static inline uint32_t random_length(uint64_t *seed, uint32_t most)
{
	uint32_t bits = next_random(seed);

	return bits % ((most >> next_random(seed) % 14) + 1);
}

/* Message `number` is a run of these bytes, from a place that depends on the number. */
static inline uint8_t *pattern(uint32_t number)
{
	static uint8_t bytes[SHM_MAX_PAYLOAD + 251];
	static uint64_t seed = 1;

	if (seed == 1)
		for (size_t i = 0; i < sizeof(bytes); i++)
			bytes[i] = (uint8_t)next_random(&seed);
	return bytes + number % 251;
}

static inline enum link_result send_numbered(struct link *link, uint32_t number, uint32_t length,
					     unsigned flags)
{
	struct segment segment = {.msn = number, .length = length};
	struct iovec iov[] = {{pattern(number), length / 3},
			      {pattern(number) + length / 3, length - length / 3}};

	return link->ops->send(link, &segment, iov, 2, flags);
}

static inline bool is_numbered(const struct arrival *arrival, uint32_t number)
{
	return arrival->segment.msn == number &&
	       !memcmp(arrival->payload, pattern(number), arrival->segment.length);
}

static inline bool is_readable(int fd, int wait_ms)
{
	return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, wait_ms) == 1;
}

/* Sleeps as an owner does. False if nothing woke it. */
static inline bool await(struct link *link)
{
	if (link->ops->set_waiting(link, true))
		return true;
	if (!is_readable(link->fd, PATIENCE_MS))
		return false;
	link->ops->on_event(link, EPOLLIN, clock_now());
	return true;
}

/* Both ends in this process. */
static inline void make_pair(struct link **initiator, struct link **responder)
{
	struct shm_invitation *invitation;
	uint8_t option[SHM_OPTION_SIZE];

	assert_int_equal(shm_invite(0, option, &invitation), ROI_OK);
	assert_int_equal(shm_take_up(0, option, sizeof(option), responder), ROI_OK);
	assert_int_equal(shm_complete(invitation, initiator), ROI_OK);
}

struct child {
	pid_t pid; /* 0 in the child */
	int channel;
};

static inline struct child start_child(void)
{
	int channels[2];
	pid_t pid;

	assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channels), 0);
	pid = fork();
	assert_true(pid >= 0);
	if (!pid)
		prctl(PR_SET_PDEATHSIG, SIGKILL);
	close(channels[!pid]);
	return (struct child){pid, channels[!!pid]};
}

static inline void tell(const struct child *child, const void *bytes, size_t length)
{
	REQUIRE(send(child->channel, bytes, length, MSG_NOSIGNAL) == (ssize_t)length);
}

static inline bool hear(const struct child *child, void *bytes, size_t length)
{
	return is_readable(child->channel, PATIENCE_MS) &&
	       recv(child->channel, bytes, length, 0) == (ssize_t)length;
}

static inline void say_go(const struct child *child)
{
	tell(child, "", 1);
}

static inline bool hear_go(const struct child *child)
{
	char go;

	return hear(child, &go, 1);
}

static inline void kill_child(const struct child *child)
{
	kill(child->pid, SIGKILL);
	waitpid(child->pid, NULL, 0);
	close(child->channel);
}

static inline void expect_success(const struct child *child)
{
	int status;

	assert_int_equal(waitpid(child->pid, &status, 0), child->pid);
	close(child->channel);
	if (WIFEXITED(status) && WEXITSTATUS(status) == CANNOT_RUN) {
		print_message("this test needs a privilege that the process lacks\n");
		skip();
	}
	assert_int_equal(status, 0);
}

/* Called on both sides; the parent initiates. NULL if the child has left. */
static inline struct link *link_up(const struct child *child)
{
	struct shm_invitation *invitation;
	uint8_t option[SHM_OPTION_SIZE];
	struct link *link = NULL;

	if (!child->pid) {
		say_go(child);
		REQUIRE(hear(child, option, sizeof(option)));
		REQUIRE(shm_take_up(0, option, sizeof(option), &link) == ROI_OK);
		say_go(child);
	} else if (hear_go(child)) {
		assert_int_equal(shm_invite(0, option, &invitation), ROI_OK);
		tell(child, option, sizeof(option));
		assert_true(hear_go(child));
		assert_int_equal(shm_complete(invitation, &link), ROI_OK);
	}
	return link;
}

/* Counts this process's mappings of links, and gives the last. */
static inline int find_mappings(struct shm_lane **lanes)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	char line[512];
	int count = 0;

	while (maps && fgets(line, sizeof(line), maps)) {
		if (!strstr(line, "/memfd:roi-shm (deleted)"))
			continue;
		*lanes = (struct shm_lane *)strtoul(line, NULL, 16); /* NOLINT */
		count++;
	}
	if (maps)
		fclose(maps);
	return count;
}

/* The initiator's lane, then the responder's. */
static inline struct shm_lane *shared_lanes(void)
{
	struct shm_lane *lanes = NULL;

	REQUIRE(find_mappings(&lanes) > 0);
	return lanes;
}

#endif
