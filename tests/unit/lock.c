/* The biased lock: who earns the bias, how it is revoked, and that it excludes throughout. */
#include "base/lock.h"

#include <linux/membarrier.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <sys/syscall.h>

#include <cmocka.h>

#include "../asleep.h"

enum { LONG_RUN = 2000, LOCKS = 100, RIVALS = 2, RIVAL_TURNS = 3 };

struct guarded {
	struct lock lock;
	volatile unsigned count; /* not atomic, so two threads inside at once lose an addition */
	atomic_uint turns;
	atomic_int waiter;
	atomic_bool is_open;
};

/* Without it the lock is a plain one, and must still exclude. */
static bool can_bias(void)
{
#ifdef __SANITIZE_THREAD__
	return false;
#else
	return syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0;
#endif
}

static void add_one(struct guarded *guarded, bool by_trying)
{
	if (by_trying)
		for (unsigned rounds = 0; !lock_try(&guarded->lock);)
			back_off(&rounds);
	else
		lock_take(&guarded->lock);

	unsigned count = guarded->count;

	for (volatile int linger = 0; linger < 20; linger++)
		continue;
	guarded->count = count + 1;
	lock_release(&guarded->lock);
}

static void *take_a_long_run(void *guarded)
{
	for (int i = 0; i < LONG_RUN; i++)
		add_one(guarded, false);
	return NULL;
}

static void *on_another_thread(void *(*function)(void *), struct guarded *guarded)
{
	pthread_t thread;
	void *result;

	assert_int_equal(pthread_create(&thread, NULL, function, guarded), 0);
	pthread_join(thread, &result);
	return result;
}

static void *try_once(void *argument)
{
	struct guarded *guarded = argument;

	if (!lock_try(&guarded->lock))
		return NULL;
	lock_release(&guarded->lock);
	return guarded;
}

static void *take_once(void *argument)
{
	struct guarded *guarded = argument;

	guarded->waiter = gettid();
	add_one(guarded, false);
	return NULL;
}

static void *run_as_ours(void *guarded)
{
	lock_thread_is_ours = true;
	return take_a_long_run(guarded);
}

static void a_run_earns_the_bias_and_another_thread_revokes_it(void **state)
{
	struct guarded guarded = {.lock.may_bias = true};

	(void)state;
	for (int round = 0; round < 2; round++) {
		add_one(&guarded, false);
		assert_false(guarded.lock.is_biased);
		take_a_long_run(&guarded);
		assert_int_equal(guarded.lock.is_biased, can_bias());
		assert_non_null(on_another_thread(try_once, &guarded));
	}
}

static void only_a_programs_thread_earns_it_on_a_lock_that_allows_it(void **state)
{
	struct guarded plain = {0}, guarded = {.lock.may_bias = true};

	(void)state;
	take_a_long_run(&plain);
	assert_false(plain.lock.is_biased);
	on_another_thread(run_as_ours, &guarded);
	assert_false(guarded.lock.is_biased);
}

static void the_owner_inside_keeps_out_every_thread(void **state)
{
	struct guarded guarded = {.lock.may_bias = true};
	pthread_t thread;

	(void)state;
	take_a_long_run(&guarded);
	lock_take(&guarded.lock);
	assert_true(lock_is_held_by(&guarded.lock, &lock_thread_is_ours));
	assert_null(on_another_thread(try_once, &guarded));
	assert_false(lock_try(&guarded.lock));
	assert_int_equal(pthread_create(&thread, NULL, take_once, &guarded), 0);
	assert_true(falls_asleep(&guarded.waiter));
	assert_int_equal(guarded.count, LONG_RUN);
	lock_release(&guarded.lock);
	pthread_join(thread, NULL);
	assert_int_equal(guarded.count, LONG_RUN + 1);
	assert_false(lock_is_held_by(&guarded.lock, &lock_thread_is_ours));
}

static void *interrupt_each(void *all)
{
	for (struct guarded *guarded = all; guarded < (struct guarded *)all + LOCKS; guarded++) {
		while (!guarded->is_open)
			usleep(1);
		for (int turn = 0; turn < RIVAL_TURNS; turn++, guarded->turns++)
			add_one(guarded, (guarded - (struct guarded *)all + turn) % 2);
	}
	return NULL;
}

/* Each revocation makes the next bias dearer, so this takes many locks, each revoked under its owner.
 */
static void no_addition_is_lost_while_rivals_revoke_the_bias(void **state)
{
	static struct guarded all[LOCKS];
	unsigned own[LOCKS] = {0};
	pthread_t rivals[RIVALS];

	(void)state;
	for (int i = 0; i < RIVALS; i++)
		assert_int_equal(pthread_create(&rivals[i], NULL, interrupt_each, all), 0);
	for (int i = 0; i < LOCKS; i++) {
		all[i].lock.may_bias = true;
		take_a_long_run(&all[i]);
		for (all[i].is_open = true; all[i].turns < RIVALS * RIVAL_TURNS; own[i]++)
			add_one(&all[i], own[i] % 2);
	}
	for (int i = 0; i < RIVALS; i++)
		pthread_join(rivals[i], NULL);
	for (int i = 0; i < LOCKS; i++) {
		assert_int_equal(all[i].count, LONG_RUN + own[i] + RIVALS * RIVAL_TURNS);
		assert_int_equal(all[i].lock.revocations > 0, can_bias());
	}
}

static void its_last_holder_is_not_taken_for_the_next(void **state)
{
	struct lock lock = {.may_bias = true};
	const void *self = &lock_thread_is_ours;

	(void)state;
	lock_take(&lock);
	assert_true(lock_is_held_by(&lock, self));
	lock_release(&lock);
	assert_false(lock_is_held_by(&lock, self));
	/* As far as another thread gets before it says who it is. */
	assert_true(lock_grab(&lock));
	assert_false(lock_is_held_by(&lock, self));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_run_earns_the_bias_and_another_thread_revokes_it),
		cmocka_unit_test(only_a_programs_thread_earns_it_on_a_lock_that_allows_it),
		cmocka_unit_test(the_owner_inside_keeps_out_every_thread),
		cmocka_unit_test(its_last_holder_is_not_taken_for_the_next),
		cmocka_unit_test(no_addition_is_lost_while_rivals_revoke_the_bias),
	};

	locks_start();
	return cmocka_run_group_tests(tests, NULL, NULL);
}
