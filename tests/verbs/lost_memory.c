/* Memory that the program unmaps, protects or truncates while it is registered. */
#include "fixture/fixture.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define READ_WRITE (PROT_READ | PROT_WRITE)
#define PRIVATE (MAP_PRIVATE | MAP_ANONYMOUS)
#define SIZE (512 * KIB)
#define PAGE ((size_t)getpagesize())

enum { OLD = 0x11, LATER = 0x77 };
enum use { PEER_WRITE, PEER_READ, PEER_ATOMIC, PEER_SEND, OWN_SEND, OWN_READ, USES };

static const uint32_t lengths[] = {8, 200000};

static uint8_t *map(void *where, size_t length, int flags, int fd)
{
	uint8_t *memory = mmap(where, length, READ_WRITE, flags, fd, 0);
	check(memory != MAP_FAILED, "mmap: %s", strerror(errno));
	return memory;
}

static bool is_all(const uint8_t *memory, size_t length, uint8_t value)
{
	return memory[0] == value && !memcmp(memory, memory + 1, length - 1);
}

/* Uses memory of `b`, and gives the status at whichever end asked. */
static enum ibv_wc_status try(enum use use, struct ibv_mr *mr, const void *at, uint32_t length)
{
	static const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
						     IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_SEND};
	struct ibv_sge own = {(uintptr_t)at, length, mr->lkey};

	a->is_scratch = true;
	state_of(b); /* its lock shows ThreadSanitizer the order that the link gives */
	if (use == PEER_SEND)
		receive(b, LIST(own));
	if (use == OWN_SEND)
		receive(a, .length = length);
	if (use >= OWN_SEND)
		post(b, use == OWN_SEND ? IBV_WR_SEND : IBV_WR_RDMA_READ, LIST(own));
	else
		post(a, opcodes[use], .length = use == PEER_ATOMIC ? 8 : length, .remote = ADDRESS(at),
		     .rkey = mr->rkey, .add = 1);

	enum ibv_wc_status status = next_completion((use >= OWN_SEND ? b : a)->send_cq).status;
	if (use == PEER_SEND || (use == OWN_SEND && !status))
		next_completion((use == PEER_SEND ? b : a)->receive_cq);
	state_of(b);
	return status;
}

/* Connects, and uses the region until every short cut to it is open. */
static struct ibv_mr *warm(uint8_t *memory, size_t length)
{
	pair(.size = SIZE);
	struct ibv_mr *mr = make_mr(pd, memory, length, ALL_RIGHTS);
	for (enum use use = 0; use < 2 * USES; use++)
		assert_int_equal(try(use % USES, mr, memory, 8), IBV_WC_SUCCESS);
	memset(memory, OLD, length);
	/* Takes the device's lock, which shows ThreadSanitizer that later requests come after. */
	state_of(b);
	return mr;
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

/* Another thread, which does one thing again and again. */
static struct {
	pthread_t thread;
	void (*act)(void);
	atomic_bool stops;
	atomic_uint rounds;
	uint8_t *memory;
	int fd;
} rival;

static void *run_rival(void *unused)
{
	for (; !rival.stops; rival.rounds++)
		rival.act();
	return unused;
}

static void start_rival(void (*act)(void))
{
	rival.act = act;
	rival.stops = false;
	rival.rounds = 0;
	assert_int_equal(pthread_create(&rival.thread, NULL, run_rival, NULL), 0);
}

static void stop_rival(void)
{
	rival.stops = true;
	pthread_join(rival.thread, NULL);
}

static void fail_to_map(void)
{
	syscall(SYS_mmap, rival.memory, (size_t)SIZE, READ_WRITE, MAP_SHARED | MAP_FIXED, -1, 0L);
	usleep(1);
}

TEST(requests_succeed_during_a_call_that_fails)
{
	struct ibv_mr *mr = warm(rival.memory = make_pages(SIZE, READ_WRITE), SIZE);
	unsigned failures = 0;

	start_rival(fail_to_map);
	while (rival.rounds < 200 && !failures)
		failures += try(PEER_WRITE, mr, rival.memory, 8) != IBV_WC_SUCCESS;
	stop_rival();
	assert_int_equal(failures, 0);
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

static void cut_and_restore(void)
{
	if (!ftruncate(rival.fd, 0) && !ftruncate(rival.fd, SIZE))
		usleep(1);
}

TEST(truncation_during_an_atomic_gives_no_signal)
{
	struct sigaction before, after;

	rival.fd = memfd_create("truncated", MFD_CLOEXEC);
	assert_int_equal(ftruncate(rival.fd, SIZE), 0);
	uint8_t *memory = map(NULL, SIZE, MAP_SHARED, rival.fd);

	sigaction(SIGBUS, NULL, &before);
	for (int round = 0; round < 20; round++) {
		struct ibv_mr *mr = warm(memory, SIZE);

		start_rival(cut_and_restore);
		while (rival.rounds < 20 && try(PEER_ATOMIC, mr, memory, 8) == IBV_WC_SUCCESS)
			continue;
		stop_rival();
		start_over();
	}
	sigaction(SIGBUS, NULL, &after);
	assert_ptr_equal(after.sa_handler, before.sa_handler);
	release_pages(memory);
	close(rival.fd);
}

static atomic_uint handled, handler_failures;
static pthread_t interrupted;

static void interrupt(void)
{
	unsigned before = handled;

	pthread_kill(interrupted, SIGUSR1);
	do
		usleep(20);
	while (handled == before && !rival.stops);
}

static void start_interrupting(void (*handler)(int))
{
	handled = handler_failures = 0;
	interrupted = pthread_self();
	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, NULL);
	start_rival(interrupt);
}

static void protect_in_handler(int signal)
{
	int saved = errno;

	(void)signal;
	if (mprotect(rival.memory, SIZE, PROT_NONE))
		handler_failures += errno != ENOMEM;
	mprotect(rival.memory, SIZE, READ_WRITE);
	handled++;
	errno = saved;
}

TEST(signal_handler_that_protects_a_region_in_use_returns)
{
	struct ibv_mr *mr = warm(rival.memory = make_pages(SIZE, READ_WRITE), SIZE);
	unsigned failures = 0;

	start_interrupting(protect_in_handler);
	while (handled < 20 && !failures)
		failures += try(OWN_SEND, mr, rival.memory, SIZE) != IBV_WC_SUCCESS;
	stop_rival();
	assert_int_equal(failures + handler_failures, 0);
}

enum { VICTIMS = 4 };

static void replace_in_handler(int signal)
{
	int saved = errno;

	(void)signal;
	if (handled < VICTIMS)
		handler_failures += syscall(SYS_mmap, rival.memory + handled * PAGE, PAGE, READ_WRITE,
					    PRIVATE | MAP_FIXED, -1, 0L) < 0;
	handled++;
	errno = saved;
}

TEST(signal_handler_that_interrupts_a_watched_call_is_watched)
{
	for (int round = 0; round < 8; round++) {
		uint8_t *memory = rival.memory = make_pages(VICTIMS * PAGE, READ_WRITE);
		uint8_t *other = make_pages(PAGE, READ_WRITE);
		struct ibv_mr *mr = warm(memory, VICTIMS * PAGE);

		for (int i = 0; i < 200; i++)
			make_mr(pd, other, PAGE, 0);
		start_interrupting(replace_in_handler);
		/* Each goes through those regions under a lock, and affects none. */
		while (handled < VICTIMS)
			syscall(SYS_mprotect, other, PAGE, PROT_READ);
		stop_rival();
		assert_int_equal(handler_failures, 0);
		assert_int_equal(try(PEER_WRITE, mr, memory + round % VICTIMS * PAGE, 8),
				 IBV_WC_REM_ACCESS_ERR);
		start_over();
	}
}

static void register_once(void)
{
	ibv_dereg_mr(ibv_reg_mr(pd, rival.memory, 1, 0));
}

static int ignore_object(struct dl_phdr_info *object, size_t size, void *unused)
{
	(void)object, (void)size, (void)unused;
	return 0;
}

/* The loader is asked about memory that is a library's. */
TEST(child_of_a_fork_during_registration_can_use_the_loader)
{
	int status = 0;

	pair();
	rival.memory = (uint8_t *)strerrordesc_np(ENOENT);
	start_rival(register_once);
	for (int i = 0; i < 50 && !status; i++) {
		pid_t child = fork();

		if (!child) {
			signal(SIGALRM, SIG_DFL);
			alarm(20);
			_exit(dl_iterate_phdr(ignore_object, NULL));
		}
		waitpid(child, &status, 0);
	}
	stop_rival();
	assert_int_equal(status, 0);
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
     CASE(failed_calls_lose_nothing), CASE(requests_succeed_during_a_call_that_fails),
     CASE(lazy_freeing_spares_registered_pages), CASE(segment_that_was_split_early_is_detached_whole),
     CASE(truncation_during_an_atomic_gives_no_signal),
     CASE(signal_handler_that_protects_a_region_in_use_returns),
     CASE(signal_handler_that_interrupts_a_watched_call_is_watched),
     CASE(child_of_a_fork_during_registration_can_use_the_loader),
     CASE(pages_that_were_registered_before_are_checked_again),
     CASE(window_loses_its_pages_with_its_region), CASE(truncated_file_fails_its_requests),
     CASE(library_stays_loaded_while_its_memory_is_registered),
     CASE(change_in_the_middle_of_a_stream_spares_the_rest),
     CASE(unmapping_in_the_middle_of_a_stream_ends_every_request))
