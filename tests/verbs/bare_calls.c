/* A program that changes registered memory without libc, and carries the note of Go's linker. */
#include "fixture/fixture.h"

#include <sys/mman.h>
#include <sys/syscall.h>

#define SIZE (256 * KIB)

__asm__(".pushsection .note.go.buildid, \"a\", %note\n"
	".balign 4\n"
	".long 4, 4, 4\n"
	".ascii \"Go\\0\\0test\"\n"
	".popsection");

static long bare(long number, long first, long second, long third, long fourth, long fifth)
{
#if defined(__x86_64__)
	register long r10 __asm__("r10") = fourth, r8 __asm__("r8") = fifth, r9 __asm__("r9") = 0;

	__asm__ volatile("syscall"
			 : "+a"(number)
			 : "D"(first), "S"(second), "d"(third), "r"(r10), "r"(r8), "r"(r9)
			 : "rcx", "r11", "memory");
	return number;
#else
	register long x8 __asm__("x8") = number, x0 __asm__("x0") = first, x1 __asm__("x1") = second;
	register long x2 __asm__("x2") = third, x3 __asm__("x3") = fourth, x4 __asm__("x4") = fifth;
	register long x5 __asm__("x5") = 0;

	__asm__ volatile("svc 0"
			 : "+r"(x0)
			 : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
			 : "memory");
	return x0;
#endif
}

static enum ibv_wc_status write_to(const struct ibv_mr *mr)
{
	post(a, IBV_WR_RDMA_WRITE, .length = 64, .remote = ADDRESS(mr->addr), .rkey = mr->rkey);
	return next_completion(a->send_cq).status;
}

static struct ibv_mr *in_use(void *memory)
{
	pair();
	struct ibv_mr *mr = make_mr(pd, memory, SIZE, ALL_RIGHTS);
	for (int i = 0; i < 4; i++)
		assert_int_equal(write_to(mr), IBV_WC_SUCCESS);
	return mr;
}

TEST(unmapped_pages_fail_their_requests)
{
	void *memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct ibv_mr *mr = in_use(memory);

	/* The kernel fills a hole from its top, so nothing small comes to the first page. */
	assert_int_equal(bare(SYS_munmap, (long)memory, SIZE, 0, 0, 0), 0);
	assert_int_equal(write_to(mr), IBV_WC_REM_ACCESS_ERR);
}

TEST(protected_pages_still_serve)
{
	void *memory = make_pages(SIZE, PROT_READ | PROT_WRITE);
	struct ibv_mr *mr = in_use(memory);

	assert_int_equal(bare(SYS_mprotect, (long)memory, SIZE, PROT_READ, 0, 0), 0);
	assert_int_equal(write_to(mr), IBV_WC_SUCCESS);
}

TEST(truncated_file_fails_its_requests)
{
	void *memory = make_pages(SIZE, PROT_READ | PROT_WRITE);
	int fd = memfd_create("truncated", MFD_CLOEXEC);

	assert_int_equal(ftruncate(fd, SIZE), 0);
	assert_int_equal(
		bare(SYS_mmap, (long)memory, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd),
		memory);
	struct ibv_mr *mr = in_use(memory);
	assert_int_equal(ftruncate(fd, 0), 0);
	assert_int_equal(write_to(mr), IBV_WC_REM_ACCESS_ERR);
	close(fd);
}

MAIN(CASE(unmapped_pages_fail_their_requests), CASE(protected_pages_still_serve),
     CASE(truncated_file_fails_its_requests))
