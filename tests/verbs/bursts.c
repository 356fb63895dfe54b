/* Streams of short posts from a program, which the device may gather. */
#include "fixture/fixture.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdio.h>

enum { POSTS = 59, SIZE = 8 };

/* Both ends poll, so nothing is acknowledged until the receiving one polls again. */
static void start_polling(void)
{
	struct ibv_wc none;

	pair();
	carries(a);
	for (int i = 0; i < 100; i++) {
		assert_int_equal(ibv_poll_cq(a->send_cq, 1, &none), 0);
		assert_int_equal(ibv_poll_cq(b->receive_cq, 1, &none), 0);
	}
}

static void write_slot(uint32_t i, const struct ibv_mr *local)
{
	size_t at = (size_t)i * SIZE;

	post(a, IBV_WR_RDMA_WRITE, .id = i, .at = at, .remote_at = at, .length = SIZE, .local = local);
}

static void send_all(void)
{
	for (uint32_t i = 0; i < POSTS; i++)
		receive(b, .id = i, .at = (size_t)i * SIZE, .length = SIZE);
	for (uint32_t i = 0; i < POSTS; i++)
		post(a, IBV_WR_SEND, .at = (size_t)i * SIZE, .length = SIZE, .unsignalled = true,
		     .flags = i % 3 ? 0 : IBV_SEND_INLINE);
}

static void expect_all(void)
{
	for (uint32_t i = 0; i < POSTS; i++)
		received(b, i, SIZE);
	landed(b, 0, a, 0, (size_t)POSTS * SIZE);
}

TEST(posts_arrive_with_no_further_call)
{
	start_polling();
	send_all();
	expect_all();
}

/* Not segments, which the kernel may merge by itself. */
static uint64_t bytes_given_to_tcp(void)
{
	enum { MOST_DESCRIPTORS = 64 };
	uint64_t total = 0;

	for (int fd = 0; fd < MOST_DESCRIPTORS; fd++) {
		struct tcp_info info = {0};

		if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof(info)}) == 0)
			total += info.tcpi_bytes_sent + info.tcpi_notsent_bytes;
	}
	return total;
}

/* The first post goes at once, and those behind it wait for one system call. */
static bool tcp_gathers(void)
{
	enum { WRITES = 8 };

	write_slot(0, NULL);
	uint64_t before = bytes_given_to_tcp();
	for (uint32_t i = 1; i < WRITES; i++)
		write_slot(i, NULL);
	bool waited = bytes_given_to_tcp() == before;
	for (uint32_t i = 0; i < WRITES; i++)
		done(a, i);
	landed(b, 0, a, 0, (size_t)WRITES * SIZE);
	return waited && bytes_given_to_tcp() > before;
}

/* In a bundle, only a header of two words lies between one Send's payload and the next's. */
__attribute__((no_sanitize("thread"))) static bool holds_a_bundle(const volatile uint64_t *word,
								  const uint64_t *end)
{
	const uint64_t *payloads = (const uint64_t *)a->model;

	for (; word + 3 < end; word++)
		for (int i = 0; *word && i < POSTS - 1; i++)
			if (word[0] == payloads[i] && word[3] == payloads[i + 1])
				return true;
	return false;
}

static bool shared_memory_bundles(void)
{
	send_all();
	expect_all();

	FILE *maps = fopen("/proc/self/maps", "re");
	char line[512], rights[5];
	void *start, *end;
	bool found = false;

	assert_non_null(maps);
	while (!found && fgets(line, sizeof(line), maps))
		found = strstr(line, "/memfd:roi-shm") &&
			sscanf(line, "%p-%p %4s", &start, &end, rights) == 3 && rights[0] == 'r' &&
			holds_a_bundle(start, end);
	fclose(maps);
	return found;
}

/* So the other tests do test gathering. A thread that loses its core loses its lease too, and then
 * rightly sends each post at once; it is enough that some stream is gathered. */
TEST(posts_travel_together)
{
	const char *link = getenv("ROI_LINK");
	bool is_tcp = link && strcmp(link, "tcp") == 0;

	for (uint64_t start = now_ms();; start_over()) {
		start_polling();
		if (is_tcp ? tcp_gathers() : shared_memory_bundles())
			return;
		check(in_time(start), "each post travelled alone");
	}
}

TEST(posts_arrive_though_the_sender_is_destroyed_at_once)
{
	start_polling();
	send_all();
	destroy_qp(a);
	expect_all();
}

TEST(posts_under_many_keys_arrive_though_the_sender_is_destroyed_at_once)
{
	enum { KEYS = 8, SENDS = 3 * KEYS };
	struct ibv_mr *regions[KEYS];

	start_polling();
	for (int i = 0; i < KEYS; i++)
		regions[i] = region(a, 0, (size_t)SENDS * SIZE, 0);
	for (uint32_t i = 0; i < SENDS; i++)
		receive(b, .id = i, .at = (size_t)i * SIZE, .length = SIZE);
	for (uint32_t i = 0; i < SENDS; i++)
		post(a, IBV_WR_SEND, .at = (size_t)i * SIZE, .length = SIZE, .unsignalled = true,
		     .local = regions[i % KEYS]);
	destroy_qp(a);
	for (uint32_t i = 0; i < SENDS; i++)
		received(b, i, SIZE);
	landed(b, 0, a, 0, (size_t)SENDS * SIZE);
}

/* The senders share a lane, and never poll, so no lease's end will send what has gathered. */
static void post_a_long_run(bool destroys)
{
	enum { PAIRS = 12, ROUNDS = 40 };
	struct ibv_cq *cq = make_cq(1, NULL);
	struct end *senders[PAIRS];

	for (int i = 0; i < PAIRS; i++) {
		struct end *receiver = make_end(.size = KIB);

		senders[i] = make_end(.size = KIB, .cq = cq);
		join(senders[i], receiver);
		receive(receiver);
		post(senders[i], IBV_WR_SEND, .unsignalled = true);
		received(receiver, 0, 0);
		for (size_t round = 0; round < ROUNDS; round++)
			receive(receiver, .id = round, .at = round * SIZE, .length = SIZE);
	}
	for (size_t round = 0; round < ROUNDS; round++)
		for (int i = 0; i < PAIRS; i++)
			post(senders[i], IBV_WR_SEND, .at = round * SIZE, .length = SIZE,
			     .unsignalled = true);
	for (int i = PAIRS; destroys && i--;)
		destroy_qp(senders[i]);
	for (int i = 0; i < PAIRS; i++) {
		for (size_t round = 0; round < ROUNDS; round++)
			received(senders[i]->peer, round, SIZE);
		landed(senders[i]->peer, 0, senders[i], 0, (size_t)ROUNDS * SIZE);
	}
}

TEST(a_long_run_over_many_queue_pairs_arrives_with_no_further_call)
{
	const char *link = getenv("ROI_LINK");

	post_a_long_run(false);
	/* Destroying drops what has found no room, and only a socket is sure to have enough. */
	if (link && strcmp(link, "tcp") == 0) {
		start_over();
		post_a_long_run(true);
	}
}

TEST(each_post_is_checked_against_its_own_key)
{
	enum { GOOD = 12 };

	start_polling();
	struct ibv_mr *narrow = region(a, 0, (size_t)GOOD * SIZE + SIZE - 1, 0);
	for (uint32_t i = 0; i < POSTS; i++)
		write_slot(i, i == GOOD - 3 ? a->mr : narrow);
	for (uint32_t i = 0; i < GOOD; i++)
		done(a, i);
	failed(a, GOOD, IBV_WC_LOC_PROT_ERR);
	for (uint32_t i = GOOD + 1; i < POSTS; i++)
		failed(a, i, IBV_WC_WR_FLUSH_ERR);
	landed(b, 0, a, 0, (size_t)GOOD * SIZE);
}

TEST(a_refused_write_ends_a_stream_at_its_own_place)
{
	enum { GOOD = 20 };

	start_polling();
	struct ibv_mr *narrow = region(b, 0, (size_t)GOOD * SIZE + SIZE - 1, ALL_RIGHTS);
	for (uint32_t i = 0; i < POSTS; i++) {
		size_t at = (size_t)i * SIZE;

		post(a, IBV_WR_RDMA_WRITE, .id = i, .at = at, .remote_at = at, .length = SIZE,
		     .rkey = i > GOOD ? 0 : narrow->rkey, .unsignalled = true);
	}
	failed(a, GOOD, IBV_WC_REM_ACCESS_ERR);
	for (uint32_t i = GOOD + 1; i < POSTS; i++)
		failed(a, i, IBV_WC_WR_FLUSH_ERR);
	landed(b, 0, a, 0, (size_t)GOOD * SIZE);
}

/* Sends of every short length, with Writes between them, run out of receives part of the way. */
TEST(a_mixed_stream_is_replayed_from_the_send_that_found_no_receive)
{
	enum { READY = 9, SENDS = POSTS / 2, STEP = 11, ROOM = 512, WRITES_AT = SENDS * ROOM };

	start_polling();
	for (uint32_t i = 0; i < READY; i++)
		receive(b, .id = i, .at = (size_t)i * ROOM, .length = ROOM);
	for (uint32_t i = 0; i < SENDS; i++) {
		post(a, IBV_WR_RDMA_WRITE, .at = i, .remote_at = WRITES_AT + i, .length = 1,
		     .unsignalled = true);
		post(a, i % 2 ? IBV_WR_SEND : IBV_WR_SEND_WITH_IMM, .at = i, .length = 1 + i * STEP,
		     .immediate = i, .unsignalled = true);
	}
	for (uint32_t i = 0; i < SENDS; i++) {
		if (i >= READY)
			receive(b, .id = i, .at = (size_t)i * ROOM, .length = ROOM);

		struct ibv_wc wc = received(b, i, 1 + i * STEP);

		assert_int_equal(wc.wc_flags, i % 2 ? 0 : IBV_WC_WITH_IMM);
		assert_true(i % 2 || be32toh(wc.imm_data) == i);
		landed(b, (size_t)i * ROOM, a, i, 1 + i * STEP);
	}
	landed(b, WRITES_AT, a, 0, SENDS);
}

MAIN(CASE(posts_travel_together), CASE(a_refused_write_ends_a_stream_at_its_own_place),
     CASE(a_mixed_stream_is_replayed_from_the_send_that_found_no_receive),
     CASE(posts_arrive_with_no_further_call), CASE(posts_arrive_though_the_sender_is_destroyed_at_once),
     CASE(posts_under_many_keys_arrive_though_the_sender_is_destroyed_at_once),
     CASE(a_long_run_over_many_queue_pairs_arrives_with_no_further_call),
     CASE(each_post_is_checked_against_its_own_key))
