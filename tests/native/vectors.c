/* Completion vectors, scheduling groups, and moving and moderating a queue. */
#include "support.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* As main() sets them. */
enum { DEFAULT_VECTORS = 2, FIRST_WIDE = 3, SOLO = 5, PINNED = 6, VECTORS = 6 };

struct watch {
	sem_t called, released;
	bool blocks;
	atomic_int thread_id;
	atomic_uint completions, inside, overlaps;
};

static int pinned_cpu;

static void handle(roi_cq *cq, void *context)
{
	struct watch *watch = context;
	roi_completion completion;
	uint32_t count;

	watch->overlaps += watch->inside++ > 0;
	watch->thread_id = gettid();
	if (!watch->blocks)
		roi_cq_arm(cq, false);
	while (roi_cq_poll(cq, &completion, 1, &count) == ROI_OK && count)
		watch->completions += completion.status == ROI_WC_OK;
	sem_post(&watch->called);
	if (watch->blocks)
		sem_wait(&watch->released);
	watch->inside--;
}

/* End b has the handler. End a is on vector 1, where nothing blocks. */
static void open_watched(struct pair *pair, struct watch *watch, roi_cq_attr attr)
{
	sem_init(&watch->called, 0, 0);
	sem_init(&watch->released, 0, 0);
	attr.size = sizeof(attr);
	attr.handler = handle;
	attr.context = watch;
	end_open(&pair->a, ROI_QP_RC, &ROI_STRUCT(roi_cq_attr, .flags = ROI_CQ_HID, .handler_id = 1));
	end_open(&pair->b, ROI_QP_RC, &attr);
	pair_connect(pair);
	OK(roi_cq_arm(pair->b.cq, false));
}

static void send_one(struct pair *pair)
{
	post_receive(&pair->b, end_sge(&pair->b, 0, 8));
	post_send(&pair->a, end_sge(&pair->a, 0, 8));
}

static roi_cq_sched *group(const char *name)
{
	roi_cq_sched *sched;

	OK(roi_cq_sched_create(device, name, ROI_CQS_EXACT_SCHED_GROUP, &sched));
	return sched;
}

static roi_handler_attr handler(uint32_t handler_id)
{
	roi_handler_attr attr = {.size = sizeof(attr)};

	OK(roi_handler_query(device, handler_id, &attr));
	return attr;
}

static uint32_t next_vector(roi_cq_sched *sched)
{
	roi_cq_attr attr = ROI_STRUCT(roi_cq_attr, .entries = 1, .sched = sched);
	roi_cq *cq;

	OK(roi_cq_create(device, &attr, &cq));
	OK(roi_cq_query(cq, &attr));
	OK(roi_cq_destroy(cq));
	return attr.handler_id;
}

static void handler_ids_run_from_one(void **state)
{
	roi_cq_attr attr = ROI_STRUCT(roi_cq_attr, .entries = 1, .flags = ROI_CQ_HID);
	roi_cq *cq;

	(void)state;
	assert_int_equal(limits.handler_ids, VECTORS);
	EXPECT(ROI_CQ_HID_INVALID, roi_cq_create(device, &attr, &cq));
	attr.handler_id = VECTORS + 1;
	EXPECT(ROI_CQ_HID_INVALID, roi_cq_create(device, &attr, &cq));
	EXPECT(ROI_CQ_HID_INVALID,
	       roi_handler_query(device, 0, &(roi_handler_attr){.size = sizeof(size_t)}));
	attr.handler_id = VECTORS;
	OK(roi_cq_create(device, &attr, &cq));
	attr.handler_id = 0;
	EXPECT(ROI_CQ_HID_INVALID, roi_cq_modify(cq, &attr, ROI_CQ_SET_HANDLER_ID));
	OK(roi_cq_query(cq, &attr));
	assert_int_equal(attr.handler_id, VECTORS);
	OK(roi_cq_destroy(cq));
}

static void queues_take_their_group_in_turn(void **state)
{
	roi_cq_sched *wide = group("wide");

	(void)state;
	for (uint32_t i = 0; i < 5; i++) {
		assert_int_equal(next_vector(wide), FIRST_WIDE + i % 2);
		assert_in_range(next_vector(NULL), 1, DEFAULT_VECTORS);
	}
	OK(roi_cq_sched_destroy(device, wide));
}

static void a_missing_group_fails_or_is_the_default(void **state)
{
	roi_cq_sched *sched;

	(void)state;
	EXPECT(ROI_CQ_NO_SCHED_GROUP,
	       roi_cq_sched_create(device, "absent", ROI_CQS_EXACT_SCHED_GROUP, &sched));
	OK(roi_cq_sched_create(device, "absent", ROI_CQS_SCHED_GROUP, &sched));
	assert_in_range(next_vector(sched), 1, DEFAULT_VECTORS);
	OK(roi_cq_sched_destroy(device, sched));
}

static void a_freed_group_handle_is_invalid(void **state)
{
	roi_cq_sched *freed = group("solo");
	roi_cq *cq;

	(void)state;
	OK(roi_cq_sched_destroy(device, freed));

	roi_cq_sched *later = group("solo");
	EXPECT(ROI_CQ_SCHED_INVALID,
	       roi_cq_create(device, &ROI_STRUCT(roi_cq_attr, .entries = 1, .sched = freed), &cq));
	EXPECT(ROI_CQ_SCHED_INVALID, roi_cq_sched_destroy(device, freed));
	OK(roi_cq_sched_destroy(device, later));
}

static void the_handler_query_names_the_thread_that_runs_handlers(void **state)
{
	roi_handler_attr attr = handler(PINNED);
	struct watch watch = {0};
	uint64_t cpus[16] = {0};
	struct pair pair;

	(void)state;
	cpus[pinned_cpu / 64] = UINT64_C(1) << pinned_cpu % 64;
	assert_memory_equal(attr.cpus, cpus, sizeof(cpus));
	assert_string_equal(attr.group, "pinned");
	assert_ptr_equal(attr.device, device);
	assert_true(attr.fd >= 0 && attr.fd != handler(1).fd);

	open_watched(&pair, &watch, (roi_cq_attr){.flags = ROI_CQ_HID, .handler_id = PINNED});
	send_one(&pair);
	assert_true(comes_within(&watch.called, PATIENCE_MS));
	assert_int_equal(watch.thread_id, attr.thread_id);
	pair_close(&pair);
}

static void writing_to_a_vector_calls_its_handlers(void **state)
{
	struct watch moved = {0}, apart = {0};
	struct pair first, second;
	int fd = handler(SOLO).fd;

	(void)state;
	open_watched(&first, &moved, (roi_cq_attr){.flags = ROI_CQ_HID, .handler_id = PINNED});
	open_watched(&second, &apart, (roi_cq_attr){.flags = ROI_CQ_HID, .handler_id = PINNED});
	OK(roi_cq_modify(first.b.cq, &ROI_STRUCT(roi_cq_attr, .handler_id = SOLO),
			 ROI_CQ_SET_HANDLER_ID));
	for (int i = 0; i < 3; i++) {
		assert_int_equal(eventfd_write(fd, 1), 0);
		assert_true(comes_within(&moved.called, PATIENCE_MS));
	}
	assert_int_equal(moved.thread_id, handler(SOLO).thread_id);
	assert_int_equal(handler(SOLO).fd, fd);
	pair_close(&first);
	assert_int_equal(eventfd_write(fd, 1), 0);
	pair_close(&second);
	assert_int_equal(apart.thread_id, 0);
}

static void a_blocked_handler_delays_its_own_group_alone(void **state)
{
	roi_cq_sched *solo = group("solo"), *wide = group("wide");
	struct watch blocker = {.blocks = true}, same = {0}, other = {0};
	struct pair blocking, beside, apart;

	(void)state;
	open_watched(&blocking, &blocker, (roi_cq_attr){.sched = solo});
	open_watched(&beside, &same, (roi_cq_attr){.sched = solo});
	open_watched(&apart, &other, (roi_cq_attr){.sched = wide});
	send_one(&blocking);
	assert_true(comes_within(&blocker.called, PATIENCE_MS));

	send_one(&beside);
	send_one(&apart);
	assert_true(comes_within(&other.called, PATIENCE_MS));
	assert_int_equal(next_completion(apart.a.cq).status, ROI_WC_OK);
	assert_false(comes_within(&same.called, 0));
	sem_post(&blocker.released);
	assert_true(comes_within(&same.called, PATIENCE_MS));
	/* One thread ran both, so the second could not have run sooner. */
	assert_int_equal(same.thread_id, blocker.thread_id);
	assert_int_equal(same.thread_id, handler(SOLO).thread_id);

	pair_close(&blocking);
	pair_close(&beside);
	pair_close(&apart);
	OK(roi_cq_sched_destroy(device, solo));
	OK(roi_cq_sched_destroy(device, wide));
}

static void await_completions(struct watch *watch, unsigned count)
{
	while (watch->completions < count)
		assert_true(comes_within(&watch->called, PATIENCE_MS));
}

static void a_queue_moves_under_load(void **state)
{
	enum { ROUNDS = 200, BURST = 8 };
	roi_cq_attr attr = {.size = sizeof(attr)};
	struct watch watch = {0};
	struct pair pair;
	unsigned sent = 0;

	(void)state;
	open_watched(&pair, &watch, attr);
	for (unsigned round = 0; round < ROUNDS; round++) {
		for (int i = 0; i < BURST; i++, sent++)
			send_one(&pair);
		attr.handler_id = 1 + round % VECTORS;
		OK(roi_cq_modify(pair.b.cq, &attr, ROI_CQ_SET_HANDLER_ID));
		for (int i = 0; i < BURST; i++)
			assert_int_equal(next_completion(pair.a.cq).status, ROI_WC_OK);
		await_completions(&watch, sent);
	}
	/* A call that began on the old vector may still take a few. */
	for (int i = 0; i < ROUNDS && watch.thread_id != handler(attr.handler_id).thread_id; i++) {
		send_one(&pair);
		next_completion(pair.a.cq);
		await_completions(&watch, ++sent);
	}
	assert_int_equal(watch.thread_id, handler(attr.handler_id).thread_id);
	assert_int_equal(watch.completions, sent);
	assert_int_equal(watch.overlaps, 0);
	pair_close(&pair);
}

static void moderation_waits_for_a_count_or_a_time(void **state)
{
	roi_cq_attr attr = ROI_STRUCT(roi_cq_attr, .moderation_count = 3, .moderation_us = 60000000,
				      .flags = ROI_CQ_HID, .handler_id = 2);
	struct watch watch = {0}, later = {0};
	struct pair pair, marker;

	(void)state;
	need(ROI_HCA_CQ_MODERATION);
	need_soft_driver();
	open_watched(&pair, &watch, attr);
	open_watched(&marker, &later, (roi_cq_attr){.flags = ROI_CQ_HID, .handler_id = 2});
	for (unsigned i = 0; i < 3; i++) {
		/* The same thread runs both handlers, and would have run the other first. */
		send_one(&marker);
		await_completions(&later, i + 1);
		assert_false(comes_within(&watch.called, 0));
		send_one(&pair);
		next_completion(pair.a.cq);
	}
	await_completions(&watch, 3);
	attr.moderation_us = 1000;
	OK(roi_cq_modify(pair.b.cq, &attr, ROI_CQ_SET_MODERATION));
	send_one(&pair);
	await_completions(&watch, 4);
	pair_close(&marker);
	pair_close(&pair);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		DEVICE_TEST(handler_ids_run_from_one),
		DEVICE_TEST(queues_take_their_group_in_turn),
		DEVICE_TEST(a_missing_group_fails_or_is_the_default),
		DEVICE_TEST(a_freed_group_handle_is_invalid),
		DEVICE_TEST(the_handler_query_names_the_thread_that_runs_handlers),
		DEVICE_TEST(a_blocked_handler_delays_its_own_group_alone),
		DEVICE_TEST(a_queue_moves_under_load),
		DEVICE_TEST(moderation_waits_for_a_count_or_a_time),
		/* Last, since its final write could reach a later test's handler. */
		DEVICE_TEST(writing_to_a_vector_calls_its_handlers),
	};
	char groups[64];

	pinned_cpu = sched_getcpu();
	snprintf(groups, sizeof(groups), "wide=2,solo=1,pinned=1@%d", pinned_cpu);
	setenv("ROI_SCHED_GROUPS", groups, 1);
	setenv("ROI_VECTORS", "2", 1);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
