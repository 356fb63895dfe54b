/* Memory that the program unmaps, protects or truncates while it is registered. */
#include "used_memory.h"

#include <dlfcn.h>
#include <limits.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/syscall.h>

enum { LATER = 0x77 };

static const uint32_t lengths[] = {8, 200000};

static bool is_all(const uint8_t *memory, size_t length, uint8_t value)
{
	return memory[0] == value && !memcmp(memory, memory + 1, length - 1);
}

/* A way to get SIZE bytes, and to give them up so that others take their addresses. */
struct way {
	uint8_t *(*get)(void);
	void (*replace)(uint8_t *memory);
	void (*release)(uint8_t *memory);
};

static void nothing_reaches_the_later_memory(struct way way)
{
	for (size_t i = 0; i < USES * COUNT(lengths); i++) {
		uint8_t *memory = way.get();
		struct ibv_mr *mr = warm(memory, SIZE);
		uint8_t *used = memory + SIZE / 2;

		way.replace(memory);
		memset(memory, LATER, SIZE);
		check(try(i % USES, mr, used, lengths[i / USES]) != IBV_WC_SUCCESS, "use %zu succeeded",
		      i);
		check(is_all(memory, SIZE, LATER), "use %zu wrote to the later memory", i);
		check(!is_all(a->memory, 8, LATER), "use %zu disclosed the later memory", i);
		start_over();
		way.release(memory);
	}
}

static uint8_t *get_pages(void)
{
	return map(NULL, SIZE, PRIVATE, -1);
}

static void release_pages(uint8_t *memory)
{
	munmap(memory, SIZE);
}

static void map_over(uint8_t *memory)
{
	map(memory, SIZE, PRIVATE | MAP_FIXED, -1);
}

/* Without MAP_FIXED, so that only the call under test tells roi of the loss. */
static void map_again(uint8_t *memory)
{
	check(map(memory, SIZE, PRIVATE, -1) == memory, "another thread has taken the address");
}

static void unmap(uint8_t *memory)
{
	munmap(memory, SIZE);
	map_again(memory);
}

static void unmap_by_number(uint8_t *memory)
{
	syscall(SYS_munmap, memory, (size_t)SIZE);
	map_again(memory);
}

static void move_away(uint8_t *memory)
{
	uint8_t *away = get_pages();
	assert_ptr_equal(mremap(memory, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, away), away);
	map_again(memory);
	release_pages(away);
}

static void move_over(uint8_t *memory)
{
	assert_ptr_equal(mremap(get_pages(), SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, memory),
			 memory);
}

static void shrink_and_grow(uint8_t *memory)
{
	assert_ptr_equal(mremap(memory, SIZE, PAGE, 0), memory);
	assert_ptr_equal(mremap(memory, PAGE, SIZE, 0), memory);
}

static void discard(uint8_t *memory)
{
	assert_int_equal(madvise(memory, SIZE, MADV_DONTNEED), 0);
}

static uint8_t *attach(void *where, int flags)
{
	int id = shmget(IPC_PRIVATE, SIZE, 0600);
	uint8_t *memory = shmat(id, where, flags);
	shmctl(id, IPC_RMID, NULL);
	check(memory != MAP_FAILED, "shmat: %s", strerror(errno));
	return memory;
}

static uint8_t *get_segment(void)
{
	return attach(NULL, 0);
}

static void detach(uint8_t *memory)
{
	assert_int_equal(shmdt(memory), 0);
	map_again(memory);
}

static void attach_over(uint8_t *memory)
{
	attach(memory, SHM_REMAP);
}

TEST(pages_that_are_replaced_fail_their_requests)
{
	void (*const replacements[])(uint8_t *) = {unmap,	    unmap_by_number, map_over,
						   shrink_and_grow, discard,	     attach_over};

	for (size_t i = 0; i < COUNT(replacements); i++)
		nothing_reaches_the_later_memory(
			(struct way){get_pages, replacements[i], release_pages});
	nothing_reaches_the_later_memory((struct way){get_segment, detach, release_pages});
}

TEST(moved_pages_fail_their_requests)
{
	nothing_reaches_the_later_memory((struct way){get_pages, move_away, release_pages});
	nothing_reaches_the_later_memory((struct way){get_pages, move_over, release_pages});
}

static bool is_resident(uintptr_t address)
{
	unsigned char resident = 0;
	return !mincore((void *)(address / PAGE * PAGE), 1, &resident) && resident & 1;
}

/* Pages that the allocator keeps are the same pages to an adapter too. */
TEST(freed_blocks_harm_nobody)
{
	for (size_t i = 0; i < 2 * USES; i++) {
		enum { HUGE = 40 * MIB };
		uint8_t *block = malloc(HUGE);
		struct ibv_mr *mr = warm(block, SIZE);
		uintptr_t address = (uintptr_t)mr->addr + SIZE / 2;
		void *grown = i < USES ? (free(block), NULL) : realloc(block, 4 * HUGE);
		bool was_given_back = !is_resident(address);
		uint8_t *later = malloc(HUGE);
		bool reused = was_given_back && address - (uintptr_t)later < HUGE - SIZE;

		if (reused)
			memset((void *)address, LATER, 64);
		try(i % USES, mr, (void *)address, 64);
		check(!reused || is_all((void *)address, 64, LATER), "use %zu wrote to the later block",
		      i);
		check(!is_all(a->memory, 8, LATER), "use %zu disclosed the later block", i);
		start_over();
		free(later);
		free(grown);
	}
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

/* The heap gives pages back from its end, when some other block is freed. */
static void *use_trimmed_heap(void *unused)
{
	enum { BLOCKS = 64, BLOCK = 100000 };
	uint8_t *blocks[BLOCKS];

	pair(.size = SIZE);
	carries(a);
	for (int i = 0; i < BLOCKS; i++)
		blocks[i] = malloc(BLOCK);
	struct ibv_mr *mr = make_mr(pd, blocks[BLOCKS - 1], BLOCK, ALL_RIGHTS);
	uintptr_t address = (uintptr_t)mr->addr + BLOCK / 2;
	assert_int_equal(try(PEER_WRITE, mr, (void *)address, 8), IBV_WC_SUCCESS);
	for (int i = BLOCKS; i--;)
		free(blocks[i]);
	malloc_trim(0);

	bool was_given_back = !is_resident(address);
	for (int i = 0; i < BLOCKS; i++)
		blocks[i] = memset(malloc(BLOCK), LATER, BLOCK);
	assert_int_equal(try(PEER_READ, mr, (void *)address, 8) != IBV_WC_SUCCESS, was_given_back);
	for (int i = 0; i < BLOCKS; i++)
		free(blocks[i]);
	return unused;
}

TEST(trimmed_heaps_fail_their_requests)
{
	pthread_t thread;

	use_trimmed_heap(NULL);
	start_over();
	assert_int_equal(pthread_create(&thread, NULL, use_trimmed_heap, NULL), 0);
	pthread_join(thread, NULL);
}

TEST(lowered_break_fails_its_requests)
{
	pair(.size = SIZE);
	carries(a);
	/* So that the allocator has no need to move the break meanwhile. */
	void *volatile room = malloc(64 * KIB), *volatile fence = malloc(64 * KIB);
	free(room);

	uint8_t *memory = sbrk(SIZE);
	struct ibv_mr *mr = make_mr(pd, memory, SIZE, ALL_RIGHTS);
	assert_ptr_equal(sbrk(-(intptr_t)SIZE), memory + SIZE);
	assert_ptr_equal(sbrk(SIZE), memory);
	assert_int_equal(try(PEER_WRITE, mr, memory + SIZE / 2, 8), IBV_WC_REM_ACCESS_ERR);
	check(is_all(memory + SIZE / 2, 8, 0), "the Write reached the later memory");
	free(fence);
}

/* Registration caches count on it. */
TEST(freed_block_that_stays_mapped_still_serves)
{
	uint8_t *block = malloc(2000), *volatile fence = malloc(2000);
	struct ibv_mr *mr = warm(block, 2000);
	uintptr_t address = (uintptr_t)mr->addr + 1000;

	free(block);
	assert_int_equal(try(PEER_READ, mr, (void *)address, 8), IBV_WC_SUCCESS);
	free(fence);
}

#define ALLOCATOR_CASES                                                                  \
	CASE(trimmed_heaps_fail_their_requests), CASE(lowered_break_fails_its_requests), \
		CASE(freed_block_that_stays_mapped_still_serves),
#else
#define ALLOCATOR_CASES
#endif

static void expect_service(struct ibv_mr *mr, uint8_t *at, uint32_t length)
{
	for (enum use use = 0; use < USES; use++)
		check(try(use, mr, at, length) == IBV_WC_SUCCESS, "use %d failed", use);
	store_word(a, 0, 41);
	assert_int_equal(try(PEER_WRITE, mr, at, length), IBV_WC_SUCCESS);
	assert_int_equal(try(PEER_ATOMIC, mr, at, 8), IBV_WC_SUCCESS);
	assert_int_equal(try(PEER_READ, mr, at, length), IBV_WC_SUCCESS);
	assert_int_equal(load_word(a, 0), 42);
}

TEST(protected_pages_still_serve)
{
	for (size_t i = 0; i < 2 * COUNT(lengths); i++) {
		uint8_t *memory = make_pages(SIZE, READ_WRITE);
		struct ibv_mr *mr = warm(memory, SIZE);

		assert_int_equal(mprotect(memory, SIZE, i % 2 ? PROT_READ : PROT_NONE), 0);
		expect_service(mr, memory + 8, lengths[i / 2]);
		assert_int_equal(mprotect(memory, SIZE, READ_WRITE), 0);
		assert_int_equal(*(uint64_t *)(memory + 8), 42);
		start_over();
	}
}

TEST(protected_pages_serve_with_no_descriptor_free)
{
	if (!fork_child()) {
		child_succeeds();
		return;
	}
	disown_all();
	open_device();

	uint8_t *memory = make_pages(SIZE, READ_WRITE);
	struct ibv_mr *mr = warm(memory, SIZE);

	assert_int_equal(mprotect(memory, SIZE, PROT_READ), 0);
	assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, 3}), 0);
	assert_int_equal(try(PEER_WRITE, mr, memory, 8), IBV_WC_SUCCESS);
	_exit(0);
}

TEST(write_to_a_read_only_shared_mapping_fails)
{
	int fd = memfd_create("read-only", MFD_CLOEXEC);
	assert_int_equal(ftruncate(fd, SIZE), 0);
	uint8_t *memory = map(NULL, SIZE, MAP_SHARED, fd);
	struct ibv_mr *mr = warm(memory, SIZE);

	assert_int_equal(mprotect(memory, SIZE, PROT_READ), 0);
	assert_int_equal(try(PEER_WRITE, mr, memory, 8), IBV_WC_REM_ACCESS_ERR);
	start_over();
	release_pages(memory);
	close(fd);
}

TEST(rest_of_a_partly_unmapped_region_still_serves)
{
	uint8_t *memory = make_pages(SIZE, READ_WRITE), *hole = memory + SIZE / 2;
	struct ibv_mr *mr = warm(memory, SIZE);

	map(hole, PAGE, PRIVATE | MAP_FIXED, -1);
	expect_service(mr, hole - 100000, 100000);
	expect_service(mr, hole + PAGE, 100000);
	assert_int_equal(try(PEER_WRITE, mr, hole - 8, 9), IBV_WC_REM_ACCESS_ERR);
	check(is_all(hole, PAGE, 0), "the Write reached the later page");
}

TEST(calls_that_lose_nothing_change_nothing)
{
	uint8_t *memory = map(NULL, 2 * SIZE, MAP_SHARED | MAP_ANONYMOUS, -1);
	struct ibv_mr *mr = warm(memory, SIZE);

	assert_int_equal(munmap(memory + 1, SIZE), -1);
	assert_int_equal(munmap(memory + SIZE, SIZE), 0);
	assert_ptr_equal(mremap(memory, SIZE, 2 * SIZE, MREMAP_MAYMOVE), memory);
	discard(memory);
	expect_service(mr, memory, 64);
	munmap(memory, 2 * SIZE);
}

TEST(failed_calls_lose_nothing)
{
	uint8_t *memory = get_pages();
	struct ibv_mr *mr = warm(memory, SIZE);

	assert_ptr_equal(mmap(memory, SIZE, READ_WRITE, MAP_SHARED | MAP_FIXED, -1, 0), MAP_FAILED);
	assert_int_equal(syscall(SYS_mremap, memory, (size_t)SIZE, 1UL << 62, MREMAP_MAYMOVE), -1);
	assert_int_equal(syscall(SYS_mremap, memory, (size_t)SIZE, (size_t)SIZE, MREMAP_FIXED, memory),
			 -1);
	assert_int_equal(syscall(SYS_munmap, memory, 1UL << 62), -1);
	assert_int_equal(madvise(memory, SIZE, MADV_REMOVE), -1);
	assert_int_equal(shmdt(memory), -1);
	assert_int_equal(syscall(SYS_mlock, memory, PAGE), 0);
	assert_int_equal(madvise(memory, SIZE, MADV_DONTNEED), -1);
	expect_service(mr, memory, 64);
	release_pages(memory);
}

TEST(lazy_freeing_spares_registered_pages)
{
	enum { PAGE_OUT = 21 };
	uint8_t *memory = memset(make_pages(3 * SIZE, READ_WRITE), OLD, 3 * SIZE);
	struct ibv_mr *mr = warm(memory + SIZE, SIZE);

	assert_int_equal(madvise(memory, 3 * SIZE, MADV_FREE), 0);
	madvise(memory, 3 * SIZE, PAGE_OUT);
	check(is_all(memory + SIZE, SIZE, OLD), "the kernel dropped registered pages");
	expect_service(mr, memory + SIZE, 64);
}

/* Its second page is protected, and its third is another mapping, from before the first verb. */
static uint8_t *early_segment;

__attribute__((constructor)) static void attach_early(void)
{
	early_segment = get_segment();
	mprotect(early_segment + PAGE, PAGE, PROT_READ);
	map(early_segment + 2 * PAGE, PAGE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1);
}

TEST(segment_that_was_split_early_is_detached_whole)
{
	uint8_t *foreign = early_segment + 2 * PAGE, *rest = foreign + PAGE;
	struct ibv_mr *mr = warm(foreign, 2 * PAGE);

	assert_int_equal(shmdt(early_segment), 0);
	assert_ptr_equal(map(rest, PAGE, PRIVATE, -1), rest);
	expect_service(mr, foreign, 64);
	assert_int_equal(try(PEER_WRITE, mr, rest, 8), IBV_WC_REM_ACCESS_ERR);
	check(is_all(rest, PAGE, 0), "the Write reached the later page");
	munmap(foreign, 2 * PAGE);
	attach_early(); /* for the next link */
}

TEST(pages_that_were_registered_before_are_checked_again)
{
	uint8_t *memory = get_pages();

	destroy(make_mr(pd, memory, SIZE, ALL_RIGHTS));
	assert_int_equal(mprotect(memory, SIZE, PROT_READ), 0);
	assert_null(ibv_reg_mr(pd, memory, SIZE, IBV_ACCESS_LOCAL_WRITE));
	destroy(make_mr(pd, memory, SIZE, 0));
	assert_null(ibv_reg_mr(pd, memory, SIZE, IBV_ACCESS_LOCAL_WRITE));
	destroy(make_mr(pd, memory, SIZE, 0));
	release_pages(memory);
	assert_null(ibv_reg_mr(pd, memory, SIZE, 0));
}

TEST(window_loses_its_pages_with_its_region)
{
	uint8_t *memory = make_pages(SIZE, READ_WRITE);
	struct ibv_mr *mr = warm(memory, SIZE), through = *mr;
	struct ibv_mw *mw = make_mw(IBV_MW_TYPE_2);

	through.rkey = ibv_inc_rkey(mw->rkey);
	post(b, IBV_WR_BIND_MW, .mw = mw, .rkey = through.rkey,
	     .bind = {mr, (uintptr_t)memory, SIZE, REMOTE_RIGHTS});
	done(b, 0);
	assert_int_equal(try(PEER_WRITE, &through, memory, 8), IBV_WC_SUCCESS);
	map_over(memory);
	assert_int_equal(try(PEER_WRITE, &through, memory, 8), IBV_WC_REM_ACCESS_ERR);
	check(is_all(memory, 8, 0), "the Write reached the later memory");
}

TEST(truncated_file_fails_its_requests)
{
	for (size_t i = 0; i < USES * COUNT(lengths); i++) {
		int fd = memfd_create("truncated", MFD_CLOEXEC);
		assert_int_equal(ftruncate(fd, SIZE), 0);
		uint8_t *memory = map(NULL, SIZE, i % 2 ? MAP_SHARED : MAP_PRIVATE, fd);
		struct ibv_mr *mr = warm(memory, SIZE);

		assert_int_equal(ftruncate(fd, SIZE / 2), 0);
		expect_service(mr, memory, 64);
		check(try(i % USES, mr, memory + SIZE / 2, lengths[i / USES]) != IBV_WC_SUCCESS,
		      "use %zu succeeded", i);
		start_over();
		release_pages(memory);
		close(fd);
	}
}

TEST(library_stays_loaded_while_its_memory_is_registered)
{
	char path[PATH_MAX];
	snprintf(path, sizeof path, "%s-plugin.so", program_invocation_name);
	void *library = dlopen(path, RTLD_NOW);
	assert_non_null(library);
	uint8_t *memory = dlsym(library, "buffer");
	struct ibv_mr *mr = warm(memory, SIZE);

	dlclose(library);
	expect_service(mr, memory + SIZE / 2, 64);
	destroy(mr);
	assert_null(dlopen(path, RTLD_NOW | RTLD_NOLOAD));
}

/* The change comes while long messages are half sent and half placed. */
TEST(change_in_the_middle_of_a_stream_spares_the_rest)
{
	enum { ROUNDS = 8, DEPTH = 6 };

	for (int round = 0; round < ROUNDS; round++) {
		uint8_t *memory = make_pages(LONG + 2 * PAGE, READ_WRITE);
		pair(.size = LONG);
		struct ibv_mr *mr = make_mr(pd, memory, LONG + 2 * PAGE, ALL_RIGHTS);
		bool sends = round % 2;

		memcpy(memory + PAGE, b->memory, sends ? LONG : 0);
		carries(a);
		for (int i = 0; i < DEPTH; i++)
			post(a, sends ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ,
			     LIST({(uintptr_t)memory + PAGE, LONG, mr->lkey}));
		map(memory, PAGE, PRIVATE | MAP_FIXED, -1);
		for (int i = 0; i < DEPTH; i++)
			done(a, 0);
		undefined(b, 0, LONG);
		assert_memory_equal(memory + PAGE, b->memory, LONG);
		start_over();
	}
}

TEST(unmapping_in_the_middle_of_a_stream_ends_every_request)
{
	enum { ROUNDS = 16, DEPTH = 32 };

	for (int round = 0; round < ROUNDS; round++) {
		uint8_t *memory = get_pages();
		struct ibv_mr *mr = warm(memory, SIZE);
		uint32_t length = round & 2 ? SIZE : 8;
		enum ibv_wr_opcode opcode = round & 1 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
		struct end *requester = round & 4 ? a : b;

		for (int i = 0; i < DEPTH && requester == a; i++)
			post(a, opcode, .length = length, .remote = ADDRESS(memory), .rkey = mr->rkey);
		for (int i = 0; i < DEPTH && requester == b; i++)
			post(b, opcode, LIST({(uintptr_t)memory, length, mr->lkey}));
		map_over(memory);
		for (int i = 0; i < DEPTH; i++)
			next_completion(requester->send_cq);
		check(is_all(memory, SIZE, 0), "round %d wrote to the later memory", round);
		start_over();
		release_pages(memory);
	}
}

MAIN(CASE(pages_that_are_replaced_fail_their_requests), CASE(moved_pages_fail_their_requests),
     CASE(freed_blocks_harm_nobody), ALLOCATOR_CASES CASE(protected_pages_still_serve),
     CASE(protected_pages_serve_with_no_descriptor_free),
     CASE(write_to_a_read_only_shared_mapping_fails),
     CASE(rest_of_a_partly_unmapped_region_still_serves), CASE(calls_that_lose_nothing_change_nothing),
     CASE(failed_calls_lose_nothing), CASE(lazy_freeing_spares_registered_pages),
     CASE(segment_that_was_split_early_is_detached_whole),
     CASE(pages_that_were_registered_before_are_checked_again),
     CASE(window_loses_its_pages_with_its_region), CASE(truncated_file_fails_its_requests),
     CASE(library_stays_loaded_while_its_memory_is_registered),
     CASE(change_in_the_middle_of_a_stream_spares_the_rest),
     CASE(unmapping_in_the_middle_of_a_stream_ends_every_request))
