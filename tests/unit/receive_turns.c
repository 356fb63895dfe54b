/* A shared receive queue tells its waiters in turn. */
#include "drivers/soft/queues/qp.h"

#include "seeded.h"

enum { WAITERS = 16, START = 1000 };

static struct srq srq;
static struct qp *qps;

/* The framework's services, which nothing here needs. */
void roi_driver_event(void *handle, roi_event_code code, roi_status status)
{
	(void)handle, (void)code, (void)status;
	abort();
}

void roi_driver_notify(roi_cq *cq)
{
	(void)cq;
	abort();
}

static int line_up(void **state)
{
	(void)state;
	srq = (struct srq){0};
	list_init(&srq.waiters);
	assert_int_equal(receive_queue_create(&srq.receives, WAITERS, 1), ROI_OK);
	qps = calloc(WAITERS, sizeof *qps);
	for (int i = 0; i < WAITERS; i++) {
		static const struct actor_ops ops;
		static struct roi_loop *loop;

		if (!loop)
			loop = loop_create("idle", NULL);
		actor_init(&qps[i].progress.actor, &ops, loop);
		actor_stop(&qps[i].progress.actor);
		assert_false(receive_take(&qps[i], &srq, 0, true));
	}
	return 0;
}

static int disperse(void **state)
{
	(void)state;
	ring_free(&srq.receives);
	free(qps);
	return 0;
}

static void post(void)
{
	assert_int_equal(receive_enqueue(&srq.receives, 1, &(roi_receive){0}), ROI_OK);
	receive_tell_waiters(&srq);
}

/* A bit for each that has been told since the last call. */
static unsigned told(void)
{
	unsigned set = 0;

	for (int i = 0; i < WAITERS; i++)
		set |= (unsigned)atomic_exchange(&qps[i].in.receive_posted, false) << i;
	return set;
}

static void each_receive_tells_the_next_waiter(void **state)
{
	(void)state;
	for (int turn = 0; turn < 2 * WAITERS; turn++) {
		struct qp *qp = &qps[turn % WAITERS];

		post();
		assert_int_equal(told(), 1U << turn % WAITERS);
		assert_true(receive_take(qp, &srq, 0, true));
		assert_false(receive_take(qp, &srq, 0, true));
	}
}

static void waiters_whose_receives_were_taken_keep_their_places(void **state)
{
	(void)state;
	post();
	post();
	assert_int_equal(told(), 3);
	assert_true(receive_take(&qps[5], &srq, 0, true) && receive_take(&qps[5], &srq, 0, true));
	assert_int_equal(receive_on_timer(&qps[1], receive_on_timer(&qps[1], START)), 0);
	assert_false(receive_take(&qps[0], &srq, 0, true) || receive_take(&qps[1], &srq, 0, true));
	for (int i = 0; i < 3; i++) {
		post();
		assert_int_equal(told(), 1 << i);
	}
}

static void waiter_that_leaves_passes_its_turn_on(void **state)
{
	(void)state;
	post();
	assert_int_equal(told(), 1);
	receive_stop_waiting(&qps[0]);
	assert_int_equal(told(), 2);
}

static void turns_that_lapse_tell_twice_as_many(void **state)
{
	uint64_t now = START;

	(void)state;
	post();
	for (int count = 1; count < WAITERS; count *= 2, now += RECEIVE_TURN) {
		assert_int_equal(told(), ((1U << count) - 1) << (count - 1));
		for (int i = count - 1; i < 2 * count - 1; i++) {
			assert_int_equal(receive_on_timer(&qps[i], now), now + RECEIVE_TURN);
			assert_int_equal(receive_on_timer(&qps[i], now + RECEIVE_TURN), 0);
		}
	}
	assert_true(list_is_empty(&srq.waiters));
}

int main(void)
{
#define CASE(name) cmocka_unit_test_setup_teardown(name, line_up, disperse)
	const struct CMUnitTest tests[] = {
		CASE(each_receive_tells_the_next_waiter),
		CASE(waiters_whose_receives_were_taken_keep_their_places),
		CASE(waiter_that_leaves_passes_its_turn_on),
		CASE(turns_that_lapse_tell_twice_as_many),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
