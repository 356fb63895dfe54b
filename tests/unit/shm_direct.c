/* Copies across processes: what is granted, revoked, and refused by the kernel. */
#include "base/words.h"
#include "shm_support.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>

enum { CHANNEL = 6, STAG = 0x1234, BASE = 0x7000, SIZE = 64 * 1024, MARGIN = 64 };

/* A child of fork() has it at the same address. */
static struct {
	uint8_t before[MARGIN], region[SIZE], after[MARGIN];
} memory;

static void grant(struct link *link, uint32_t stag, bool readable, bool writable)
{
	link->ops->grant(link, &(struct link_grant){CHANNEL, stag, readable, writable, BASE, SIZE,
						    memory.region});
}

static bool copy(struct link *link, bool write, uint32_t stag, uint64_t offset, void *bytes,
		 size_t length)
{
	struct iovec iov[] = {
		{bytes, length / 2}, {(char *)bytes + length / 2, length - length / 2}, {NULL, 0}};

	return link->ops->copy_direct(link, CHANNEL, write, stag, offset, iov, 3);
}

static bool write_word(struct link *link, uint32_t stag)
{
	return copy(link, true, stag, BASE, "written", 8);
}

static bool is_zero(const volatile void *bytes, size_t length)
{
	const volatile uint8_t *byte = bytes;

	while (length && !*byte++)
		length--;
	return !length;
}

struct pair {
	struct link *requester, *target;
};

static int clear(void **state)
{
	(void)state;
	memset(&memory, 0, sizeof(memory));
	return 0;
}

static int open_pair(void **state)
{
	static struct pair pair;

	make_pair(&pair.requester, &pair.target);
	*state = &pair;
	return clear(state);
}

static int close_pair(void **state)
{
	struct pair *pair = *state;

	pair->requester->ops->destroy(pair->requester);
	pair->target->ops->destroy(pair->target);
	return 0;
}

static void bytes_move_both_ways(void **state)
{
	struct pair *pair = *state;
	static uint8_t back[SHM_MAX_PAYLOAD];
	uint64_t seed = 9;

	grant(pair->target, STAG, true, true);
	for (uint32_t i = 0; i < 200; i++) {
		uint32_t length = 1 + random_length(&seed, SHM_MAX_PAYLOAD - 1);
		uint32_t at = i % 2 ? SIZE - length : next_random(&seed) % (SIZE - length);

		if (string_copy_tears((uintptr_t)memory.region + at, pattern(i)))
			continue;
		assert_true(copy(pair->requester, true, STAG, BASE + at, pattern(i), length));
		assert_memory_equal(memory.region + at, pattern(i), length);
		assert_true(copy(pair->requester, false, STAG, BASE + at, back, length));
		assert_memory_equal(back, pattern(i), length);
	}
	assert_true(is_zero(memory.before, MARGIN) && is_zero(memory.after, MARGIN));
}

static void only_what_is_granted_is_copied(void **state)
{
	struct pair *pair = *state;
	char word[8] = "written";

	assert_false(write_word(pair->requester, STAG));
	grant(pair->target, STAG, true, false);
	assert_false(write_word(pair->requester, STAG));
	grant(pair->target, STAG, false, true);
	assert_false(copy(pair->requester, false, STAG, BASE, word, 8));
	assert_false(write_word(pair->requester, STAG + 1));
	assert_false(write_word(pair->requester, 0));
	assert_false(copy(pair->requester, true, STAG, BASE - 1, word, 8));
	assert_false(copy(pair->requester, true, STAG, BASE + SIZE - 7, word, 8));
	assert_false(copy(pair->requester, true, STAG, UINT64_MAX - 3, word, 8));
	pair->target->ops->set_waiting(pair->target, false);
	assert_false(write_word(pair->requester, STAG));
	assert_true(is_zero(&memory, sizeof(memory)));
	pair->target->ops->set_waiting(pair->target, true);
	assert_true(write_word(pair->requester, STAG));
}

static bool write_word_on(struct link *link, uint32_t channel)
{
	return link->ops->copy_direct(link, channel, true, STAG, BASE, &(struct iovec){"written", 8},
				      1);
}

static void a_grant_is_for_one_channel(void **state)
{
	struct pair *pair = *state;
	struct link_grant neighbours = {CHANNEL + 1, STAG, true, false, BASE, SIZE, memory.region};

	grant(pair->target, STAG, true, true);
	assert_false(write_word_on(pair->requester, 0));
	assert_false(write_word_on(pair->requester, CHANNEL + 1));
	pair->target->ops->grant(pair->target, &neighbours);
	assert_false(write_word_on(pair->requester, CHANNEL + 1));
	assert_true(is_zero(&memory, sizeof(memory)));
	assert_true(write_word_on(pair->requester, CHANNEL));

	neighbours.writable = true;
	pair->target->ops->grant(pair->target, &neighbours);
	assert_true(write_word_on(pair->requester, CHANNEL + 1));
	pair->target->ops->revoke(pair->target, STAG);
	assert_false(write_word_on(pair->requester, CHANNEL));
	assert_false(write_word_on(pair->requester, CHANNEL + 1));
}

static void grants_are_evicted_and_revoked(void **state)
{
	struct pair *pair = *state;

	for (uint32_t stag = 1; stag <= SHM_GRANTS + 1; stag++)
		grant(pair->target, stag, true, true);
	assert_false(write_word(pair->requester, 1));
	pair->target->ops->revoke(pair->target, 2);
	assert_false(write_word(pair->requester, 2));
	assert_true(write_word(pair->requester, 3));
	pair->target->ops->revoke(pair->target, 0);
	for (uint32_t stag = 1; stag <= SHM_GRANTS + 1; stag++)
		assert_false(write_word(pair->requester, stag));
}

static void a_missing_canary_stops_the_copy(void **state)
{
	struct pair *pair = *state;

	grant(pair->target, STAG, true, true);
	shared_lanes()[1].canary_address = 8;
	assert_false(write_word(pair->requester, STAG));
	assert_true(is_zero(&memory, sizeof(memory)));
}

static void a_process_that_fails_the_challenge_is_never_written(void **state)
{
	struct pair *pair = *state;

	grant(pair->target, STAG, true, true);
	shared_lanes()[1].challenge_address = (uintptr_t)memory.before;
	assert_false(write_word(pair->requester, STAG));
	assert_true(is_zero(&memory, sizeof(memory)));
}

enum requester { STOPPED, SLEEPING, SPINNING };

/* The requester says that it is copying, and never stops saying so. */
static void revoke_from(enum requester requester, bool has_descriptors)
{
	struct child child = start_child();
	struct link *link = link_up(&child);
	struct shm_lane *lane = shared_lanes();
	struct rlimit limit;

	if (!child.pid && requester == STOPPED)
		raise(SIGSTOP);
	while (!child.pid && !is_readable(child.channel, requester == SPINNING ? 0 : 1000))
		continue;
	if (!child.pid)
		_exit(0);
	if (requester == STOPPED)
		assert_int_equal(waitpid(child.pid, NULL, WUNTRACED), child.pid);
	grant(link, STAG, true, true);
	lane += !lane->grants[0].stag;
	lane->copier = child.pid;
	lane->copying = STAG;
	lane->spans[1].length = 8;
	getrlimit(RLIMIT_NOFILE, &limit);
	setrlimit(RLIMIT_NOFILE,
		  &(struct rlimit){has_descriptors ? limit.rlim_cur : 0, limit.rlim_max});
	link->ops->revoke(link, STAG);
	setrlimit(RLIMIT_NOFILE, &limit);
	assert_int_equal(lane->spans[1].length, 0);
	kill(child.pid, SIGCONT);
	say_go(&child);
	expect_success(&child);
	link->ops->destroy(link);
}

static void a_stopped_requester_is_cancelled_and_not_waited_for(void **state)
{
	(void)state;
	revoke_from(STOPPED, true);
	revoke_from(STOPPED, false);
}

static void a_false_claim_of_copying_does_not_block_revocation(void **state)
{
	(void)state;
	revoke_from(SLEEPING, true);
	revoke_from(SPINNING, true);
}

/* The child is the target, and waits to be told to go on. */
static struct link *start_target(struct child *child)
{
	struct link *link;

	*child = start_child();
	link = link_up(child);
	if (child->pid) {
		assert_true(hear_go(child));
		return link;
	}
	grant(link, STAG, true, true);
	say_go(child);
	REQUIRE(hear_go(child));
	return link;
}

static void a_copy_lands_in_the_peer_alone(void **state)
{
	struct child child;
	struct link *link = start_target(&child);

	(void)state;
	if (!child.pid)
		_exit(strcmp((char *)memory.region, "written") != 0);
	assert_true(write_word(link, STAG));
	assert_true(is_zero(&memory, sizeof(memory)));
	say_go(&child);
	expect_success(&child);
	assert_false(write_word(link, STAG));
	link->ops->destroy(link);
}

static void nothing_lands_after_revocation(void **state)
{
	struct child child;
	struct link *link = start_target(&child);
	static uint8_t ones[SIZE];

	(void)state;
	for (int round = 0; !child.pid && round < 100; round++) {
		grant(link, STAG, true, true);
		while (is_zero(memory.region, 1))
			usleep(20);
		link->ops->revoke(link, STAG);
		memset(memory.region, 0, SIZE);
		usleep(200);
		REQUIRE(is_zero(memory.region, SIZE));
	}
	if (!child.pid)
		_exit(0);
	memset(ones, 1, SIZE);
	say_go(&child);
	while (!is_readable(child.channel, 0))
		copy(link, true, STAG, BASE, ones, SIZE);
	link->ops->destroy(link);
	expect_success(&child);
}

static bool filter_call(uint32_t number, uint32_t action)
{
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, action),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	return !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) &&
	       !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
		      &(struct sock_fprog){COUNT_OF(steps), steps});
}

static bool refuse_reads(void)
{
	return filter_call(SYS_process_vm_readv, SECCOMP_RET_ERRNO | ENOSYS);
}

static bool refuse_writes(void)
{
	return filter_call(SYS_process_vm_writev, SECCOMP_RET_ERRNO | EPERM);
}

static bool enter_pid_namespace(void)
{
	int status = 0;
	pid_t inner;

	if (unshare(CLONE_NEWPID))
		return false;
	/* Without the C library's and the sanitizers' fork handlers, which may start threads. */
	inner = (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
	if (inner)
		_exit(waitpid(inner, &status, 0) != inner || status);
	return true;
}

static void expect_fallback(bool (*confine)(void))
{
	struct child child = start_child();
	struct arrival arrival;
	struct link *link;

	if (!child.pid && !confine())
		_exit(CANNOT_RUN);
	link = link_up(&child);
	if (!child.pid) {
		REQUIRE(hear_go(&child) && !write_word(link, STAG));
		/* It does not ask again. */
		REQUIRE(filter_call(SYS_process_vm_readv, SECCOMP_RET_KILL_PROCESS));
		REQUIRE(filter_call(SYS_process_vm_writev, SECCOMP_RET_KILL_PROCESS));
		REQUIRE(!write_word(link, STAG));
		_exit(send_numbered(link, 1, 8, 0) != LINK_DONE);
	}
	if (link) {
		grant(link, STAG, true, true);
		say_go(&child);
	}
	expect_success(&child);
	assert_true(link && link->ops->receive(link, &arrival) == LINK_DONE &&
		    is_numbered(&arrival, 1));
	assert_true(is_zero(&memory, sizeof(memory)));
	link->ops->destroy(link);
}

static void a_seccomp_filter_leaves_the_ring(void **state)
{
	(void)state;
	expect_fallback(refuse_reads);
	expect_fallback(refuse_writes);
}

static void a_pid_namespace_leaves_the_ring(void **state)
{
	(void)state;
	expect_fallback(enter_pid_namespace);
}

#define PAIR_TEST(name) cmocka_unit_test_setup_teardown(name, open_pair, close_pair)

int main(void)
{
	const struct CMUnitTest tests[] = {
		PAIR_TEST(bytes_move_both_ways),
		PAIR_TEST(only_what_is_granted_is_copied),
		PAIR_TEST(a_grant_is_for_one_channel),
		PAIR_TEST(grants_are_evicted_and_revoked),
		PAIR_TEST(a_missing_canary_stops_the_copy),
		PAIR_TEST(a_process_that_fails_the_challenge_is_never_written),
		cmocka_unit_test(a_stopped_requester_is_cancelled_and_not_waited_for),
		cmocka_unit_test(a_false_claim_of_copying_does_not_block_revocation),
		/* In these the parent copies to its child, which Yama allows. */
		cmocka_unit_test_setup(a_copy_lands_in_the_peer_alone, clear),
		cmocka_unit_test_setup(nothing_lands_after_revocation, clear),
		cmocka_unit_test_setup(a_seccomp_filter_leaves_the_ring, clear),
		cmocka_unit_test_setup(a_pid_namespace_leaves_the_ring, clear),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
