/* Memory that a program reads or changes while the device is at it. */
#include "fixture/fixture.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { WORDS = 8, ROUNDS = 4000 };

static atomic_bool finished;

static pthread_t start(void *(*main)(void *), void *argument)
{
	pthread_t thread;

	finished = false;
	assert_int_equal(pthread_create(&thread, NULL, main, argument), 0);
	return thread;
}

static void *finish(pthread_t thread)
{
	void *result;

	finished = true;
	pthread_join(thread, &result);
	return result;
}

static void *find_torn_word(void *memory)
{
	for (size_t i = 0; !finished; i++) {
		uint64_t word = ((volatile uint64_t *)memory)[1 + i % 2 * (WORDS - 1)];

		if (word && ~word)
			return memory;
	}
	return NULL;
}

/* The target makes no call, so in shared memory the Writes are direct copies. */
TEST(aligned_words_land_whole)
{
	const struct {
		size_t at;
		uint32_t length;
	} writes[] = {{8, 8}, {8, 8 * WORDS}, {3, 8 * WORDS + 7}, {8, 4000}};

	pair_across(stand_by, .size = 4 * KIB);
	a->is_scratch = true;
	b->is_scratch = true;
	memset(b->memory, 0, 4 * KIB);

	pthread_t watcher = start(find_torn_word, b->memory);

	for (size_t i = 0; i < COUNT(writes) * ROUNDS; i++) {
		memset(a->memory, i % 2 ? 0 : 0xff, 4 * KIB);
		post(a, IBV_WR_RDMA_WRITE, .length = writes[i / ROUNDS].length,
		     .remote_at = writes[i / ROUNDS].at);
		done(a, 0);
	}
	check(!finish(watcher), "a word was seen half written");
	meet();
	child_succeeds();
}

static void *scribble(void *memory)
{
	for (size_t i = 0; !finished; i++)
		((volatile uint8_t *)memory)[i * 4099 % MIB]++;
	return NULL;
}

/* Live migration does this. */
TEST(request_from_changing_memory_succeeds)
{
	pair(.size = MIB);
	a->is_scratch = true;
	b->is_scratch = true;

	pthread_t scribbler = start(scribble, a->memory);

	for (uint32_t i = 0; i < 300; i++) {
		uint32_t length = MIB >> i % 8;

		receive(b, .length = length);
		post(a, IBV_WR_RDMA_WRITE, .length = length, .unsignalled = true);
		post(a, IBV_WR_SEND, .length = length);
		post(b, IBV_WR_RDMA_READ, .length = length);
		done(a, 0);
		done(b, 0);
		received(b, 0, length);
	}
	finish(scribbler);
}

static void deregister_when_told(void)
{
	meet();
	destroy(b->mr);
	memset(b->memory, 0, b->shape.size);
	meet();
	meet();
}

/* Lets the Write's source come only once the target has deregistered, whichever way it travels. */
static void *page_in_late(void *argument)
{
	int faults = *(int *)argument;
	struct uffd_msg fault;
	uint8_t *page = memset(aligned_alloc(64 * KIB, 64 * KIB), 0xff, 64 * KIB);

	if (read(faults, &fault, sizeof fault) == sizeof fault) {
		meet();
		meet();
		ioctl(faults, UFFDIO_COPY,
		      &(struct uffdio_copy){.dst = fault.arg.pagefault.address,
					    .src = (uintptr_t)page,
					    .len = (size_t)getpagesize()});
	}
	free(page);
	return NULL;
}

TEST(slow_source_neither_delays_nor_outlasts_deregistration)
{
	size_t length = (size_t)getpagesize();
	int faults = (int)syscall(SYS_userfaultfd, O_CLOEXEC);

	if (faults < 0)
		skip_because("userfaultfd needs root");
	pair_across(deregister_when_told, .size = 64 * KIB);
	b->is_scratch = true;
	for (int i = 0; i < 3; i++) {
		post(a, IBV_WR_RDMA_WRITE, .length = 8);
		done(a, 0);
	}

	/* Another process takes the page away, as swapping would. */
	uint8_t *source = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr = make_mr(pd, source, length, 0);
	if (!fork())
		_exit(madvise(source, length, MADV_REMOVE));
	wait(NULL);
	assert_int_equal(ioctl(faults, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}), 0);
	assert_int_equal(ioctl(faults, UFFDIO_REGISTER,
			       &(struct uffdio_register){.range = {(uintptr_t)source, length},
							 .mode = UFFDIO_REGISTER_MODE_MISSING}),
			 0);

	pthread_t pager = start(page_in_late, &faults);

	post(a, IBV_WR_RDMA_WRITE, LIST({(uintptr_t)source, (uint32_t)length, mr->lkey}));
	failed(a, 0, IBV_WC_REM_ACCESS_ERR);
	finish(pager);
	check(!memchr(b->memory, 0xff, length), "the Write landed after deregistration");
	meet();
	child_succeeds();
	close(faults);
	destroy(mr);
	munmap(source, length);
}

MAIN(CASE(aligned_words_land_whole), CASE(request_from_changing_memory_succeeds),
     CASE(slow_source_neither_delays_nor_outlasts_deregistration))
