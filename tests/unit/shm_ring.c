/* The ring by itself, against a queue of what was written. */
#include "link/shm/ring.h"

#include "shm_support.h"

#include <sys/mman.h>

enum { MOST_RECORDS = SHM_RING_SIZE / SHM_LINE };

struct model {
	struct shm_lane *lane;
	struct shm_writer writer;
	struct shm_reader reader;
	uint32_t lengths[MOST_RECORDS];
	uint32_t written, read;
};

static int make_model(void **state)
{
	struct model *model = calloc(1, sizeof(*model));

	model->lane =
		mmap(NULL, SHM_LANE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	shm_writer_init(&model->writer, model->lane);
	model->reader.lane = model->lane;
	*state = model;
	return model->lane == MAP_FAILED;
}

static int free_model(void **state)
{
	struct model *model = *state;

	shm_writer_release(&model->writer);
	munmap(model->lane, SHM_LANE_SIZE);
	free(model);
	return 0;
}

static bool write_one(struct model *model, uint32_t length)
{
	struct segment segment = {.msn = model->written, .length = length};
	enum shm_outcome outcome = shm_writer_reserve(&model->writer, length);

	assert_int_not_equal(outcome, SHM_CORRUPT);
	if (outcome == SHM_WAIT)
		return false;
	shm_writer_put(&model->writer, &segment, &(struct iovec){pattern(model->written), length}, 1);
	model->lengths[model->written++ % MOST_RECORDS] = length;
	return true;
}

static bool take(struct model *model, struct arrival *arrival)
{
	enum shm_outcome outcome;

	do {
		if (shm_reader_should_publish(&model->reader))
			shm_reader_publish(&model->reader);
		outcome = shm_reader_take(&model->reader, &arrival->segment, &arrival->payload);
	} while (outcome == SHM_OK && !arrival->payload);
	assert_int_not_equal(outcome, SHM_CORRUPT);
	return outcome == SHM_OK;
}

static bool read_one(struct model *model)
{
	struct arrival arrival;

	if (!take(model, &arrival)) {
		assert_int_equal(model->read, model->written);
		return false;
	}
	assert_int_not_equal(model->read, model->written);
	assert_int_equal(arrival.segment.length, model->lengths[model->read % MOST_RECORDS]);
	assert_true(is_numbered(&arrival, model->read++));
	return true;
}

static void read_all(struct model *model)
{
	while (read_one(model))
		continue;
}

static void trim(struct model *model)
{
	assert_int_not_equal(shm_writer_audit(&model->writer), SHM_CORRUPT);
	shm_writer_trim(&model->writer);
}

static void write_burst(struct model *model, uint64_t *seed, uint32_t most)
{
	for (uint32_t n = random_length(seed, 600); n; n--) {
		uint32_t length = next_random(seed) % 50 ? random_length(seed, most) : most;

		if (write_one(model, length))
			continue;
		/* Reading everything must make room, though the reader publishes lazily. A second
		 * round is for a jump that could only then be written. */
		read_all(model);
		if (!write_one(model, length)) {
			read_all(model);
			assert_true(write_one(model, length));
		}
	}
}

static void any_mix_of_steps_delivers_in_order(void **state)
{
	struct model *model = *state;
	uint64_t seed = 5;

	for (int step = 0; step < 20000; step++) {
		write_burst(model, &seed, step / 500 % 2 ? SHM_MAX_PAYLOAD : 300);
		for (uint32_t n = random_length(&seed, 1200); n && read_one(model);)
			n--;
		if (next_random(&seed) % 4 == 0)
			trim(model);
	}
	read_all(model);
	assert_true(model->writer.tail / SHM_LANE_SIZE > 1000);
}

static void old_payload_never_passes_for_a_record(void **state)
{
	struct model *model = *state;
	uint64_t forged[200 / sizeof(uint64_t)] = {0};
	struct segment segment = {.length = sizeof(forged)};
	struct arrival arrival;

	/* Each line of this payload starts with the stamp that it will need on the next lap. */
	for (size_t line = SHM_LINE; line < sizeof(forged); line += SHM_LINE)
		forged[(line - sizeof(struct shm_record)) / sizeof(uint64_t)] =
			SHM_LANE_SIZE + line + SHM_RECORD_SEGMENT;
	assert_int_equal(shm_writer_reserve(&model->writer, segment.length), SHM_OK);
	shm_writer_put(&model->writer, &segment, &(struct iovec){forged, sizeof(forged)}, 1);
	assert_true(take(model, &arrival));
	assert_int_equal(shm_kind_at(model->lane, SHM_LANE_SIZE + SHM_LINE), SHM_RECORD_SEGMENT);
	while (model->writer.tail < 2 * (uint64_t)SHM_LANE_SIZE) {
		assert_true(write_one(model, 0));
		read_all(model);
	}
}

static void a_prompt_reader_keeps_the_ring_in_one_page(void **state)
{
	struct model *model = *state;

	for (uint32_t i = 0; i < 10000; i++) {
		assert_true(write_one(model, i % 200));
		read_all(model);
	}
	assert_int_equal(model->writer.touched, 4096);
}

static void a_late_reader_gets_the_whole_ring(void **state)
{
	struct model *model = *state;

	while (write_one(model, 8))
		continue;
	assert_int_equal(model->written, MOST_RECORDS - 1);
	read_all(model);
}

static void an_impossible_head_is_refused(void **state)
{
	struct model *model = *state;
	const uint64_t lies[] = {1, 2 * SHM_LINE, UINT64_MAX - SHM_LINE + 1};

	assert_true(write_one(model, 0));
	for (size_t i = 0; i < COUNT_OF(lies); i++) {
		model->lane->head = lies[i];
		assert_int_equal(shm_writer_make_room(&model->writer, SHM_LINE), SHM_CORRUPT);
	}
}

static void a_record_cannot_pass_the_end(void **state)
{
	struct model *model = *state;
	struct shm_record *record;
	struct arrival arrival;

	model->reader.head = SHM_RING_SIZE - 2 * SHM_LINE;
	record = shm_record_at(model->lane, model->reader.head);
	record->stamp = model->reader.head + SHM_RECORD_SEGMENT;
	record->segment.length = SHM_LINE;
	assert_int_equal(shm_reader_take(&model->reader, &arrival.segment, &arrival.payload),
			 SHM_CORRUPT);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, make_model, free_model)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(any_mix_of_steps_delivers_in_order),
		TEST(old_payload_never_passes_for_a_record),
		TEST(a_prompt_reader_keeps_the_ring_in_one_page),
		TEST(a_late_reader_gets_the_whole_ring),
		TEST(an_impossible_head_is_refused),
		TEST(a_record_cannot_pass_the_end),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
