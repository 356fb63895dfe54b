/* The resuming stream, in the corners that a real network seldom reaches. */
#include "resume_support.h"

#include "base/clock.h"
#include "seeded.h"

static uint8_t bytes[1000];
static const struct iovec all = {bytes, sizeof bytes};

static void endless_acknowledgements_do_not_keep_the_reader(void **state)
{
	struct path path;
	struct stream *stream = resume_on(&path, false, NULL, 0);

	(void)state;
	for (int i = 0; i < 100000; i++)
		path_put(&path, (struct record){.type = RECORD_DATA});
	path_put(&path, (struct record){.type = RECORD_END});
	assert_int_equal(stream->ops->read(stream, &all, 1), STREAM_AGAIN);
	assert_true(path.in.read < path.in.written / 2);
	while (stream->ops->read(stream, &all, 1) == STREAM_AGAIN)
		assert_true(stream->has_input);
	assert_int_equal(path.in.read, path.in.written);
	stream->ops->close(stream, true);
	path_free(&path);
}

static void a_black_hole_is_noticed_while_bytes_are_sent_again(void **state)
{
	struct path first, second;
	struct stream *stream = resume_on(&first, false, NULL, 0);
	uint64_t now = clock_now() + SECOND;

	(void)state;
	assert_int_equal(stream->ops->write(stream, &all, 1, 0), sizeof bytes);
	assert_true(resume_call(&second, 1));
	path_put_switch(&second, 0);
	second.out.write_limit = sizeof bytes / 2;
	stream->ops->on_event(stream, 0, now);
	assert_int_equal(stream->migrations, 1);

	second.out.silent = true;
	stream->ops->on_event(stream, 0, now + 10 * SECOND);
	stream->ops->on_event(stream, 0, now + 11 * SECOND);
	assert_true(second.out.ended);
	stream->ops->close(stream, true);
	path_free(&first);
	path_free(&second);
}

static void a_call_from_before_the_last_acknowledgement_is_dropped(void **state)
{
	struct path first, stale, fresh;
	struct stream *stream = resume_on(&first, true, NULL, 0);

	(void)state;
	assert_int_equal(stream->ops->write(stream, &all, 1, 0), sizeof bytes);
	path_put(&first, (struct record){RECORD_DATA, 0, sizeof bytes / 2});
	first.in.ended = true;
	for (int i = 0; i < 2; i++)
		assert_int_equal(stream->ops->read(stream, &all, 1), STREAM_AGAIN);

	assert_true(resume_call(&stale, 0));
	path_put_switch(&stale, 0);
	assert_int_equal(stream->ops->read(stream, &all, 1), STREAM_AGAIN);
	assert_true(stale.out.ended);

	assert_true(resume_call(&fresh, 0));
	path_put_switch(&fresh, sizeof bytes / 2);
	assert_int_equal(stream->ops->read(stream, &all, 1), STREAM_AGAIN);
	assert_int_equal(stream->migrations, 1);
	assert_int_equal(fresh.out.written, RECORD_SWITCH_SIZE + RECORD_HEADER + sizeof bytes / 2);
	stream->ops->close(stream, true);
	path_free(&first);
	path_free(&stale);
	path_free(&fresh);
}

static void shutting_in_the_middle_of_a_record_does_not_wait(void **state)
{
	struct path path;
	struct stream *stream = resume_on(&path, false, NULL, 0);

	(void)state;
	path.out.write_limit = RECORD_HEADER + 10;
	assert_int_equal(stream->ops->write(stream, &all, 1, 0), 10);
	path.out.write_limit = SIZE_MAX;
	assert_int_equal(stream->ops->shut(stream), STREAM_FAILED);
	stream->ops->close(stream, true);
	path_free(&path);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(endless_acknowledgements_do_not_keep_the_reader),
		cmocka_unit_test(a_black_hole_is_noticed_while_bytes_are_sent_again),
		cmocka_unit_test(a_call_from_before_the_last_acknowledgement_is_dropped),
		cmocka_unit_test(shutting_in_the_middle_of_a_record_does_not_wait),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
