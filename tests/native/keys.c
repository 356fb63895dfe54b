/* The pool of allocated keys. */
#include "support.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { KEY_POOL = 200 }; /* as main() sets it */

static void the_key_pool_runs_dry_and_sleeping_grows_it(void **state)
{
	static roi_mr *keys[4096];
	size_t count = 0;

	(void)state;
	need(ROI_HCA_FAST_REGISTER);
	while (roi_mr_allocate(pd, ROI_KEY_NOSLEEP, &keys[count]) == ROI_OK)
		assert_in_range(++count, 1, KEY_POOL);
	assert_int_equal(count, KEY_POOL);
	EXPECT(ROI_NO_RESOURCES, roi_mr_allocate(pd, ROI_KEY_NOSLEEP, &keys[count]));
	OK(roi_mr_deregister(keys[0]));
	OK(roi_mr_allocate(pd, ROI_KEY_NOSLEEP, &keys[0]));
	OK(roi_mr_allocate(pd, ROI_KEY_SLEEP, &keys[count++]));
	for (int i = 0; i < KEY_POOL; i++)
		OK(roi_mr_allocate(pd, ROI_KEY_NOSLEEP, &keys[count++]));
	while (count)
		OK(roi_mr_deregister(keys[--count]));
}

/* The sanitizers bring their own allocator, and make system calls of their own. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define CAN_WATCH_CALLS 0
#else
#define CAN_WATCH_CALLS 1

static _Thread_local bool may_not_allocate;

#define WATCH(name, parameters, ...)                                 \
	void *__libc_##name parameters;                              \
	__attribute__((visibility("default"))) void *name parameters \
	{                                                            \
		if (may_not_allocate)                                \
			_exit(2);                                    \
		return __libc_##name(__VA_ARGS__);                   \
	}

/* clang-format off */
WATCH(malloc, (size_t size), size)
WATCH(calloc, (size_t nmemb, size_t size), nmemb, size)
WATCH(realloc, (void *ptr, size_t size), ptr, size)
/* clang-format on */

static roi_key_wait watched_wait;

static unsigned *keys_allocated; /* shared with the child, and set only if it got to the end */

/* Any system call but the exit kills this process, and so does any allocation. */
static int allocate_keys_while_watched(void)
{
	struct sock_filter only_exit[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
	};
	unsigned count = 0;
	roi_mr *mr;

	setenv("CMOCKA_TEST_ABORT", "1", 1);
	open_device(NULL);
	if (prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, only_exit}))
		return 3;
	may_not_allocate = true;
	while (count < 4000 && roi_mr_allocate(pd, watched_wait, &mr) == ROI_OK)
		count++;
	*keys_allocated = count;
	return 0;
}

static unsigned keys_while_watched(roi_key_wait wait)
{
	keys_allocated = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	watched_wait = wait;
	run_in_child(allocate_keys_while_watched);

	unsigned count = *keys_allocated;

	munmap(keys_allocated, 1);
	return count;
}

static void nosleep_makes_no_allocation_or_system_call(void **state)
{
	(void)state;
	need(ROI_HCA_FAST_REGISTER);
	assert_int_not_equal(keys_while_watched(ROI_KEY_NOSLEEP), 0);
	assert_int_equal(keys_while_watched(ROI_KEY_SLEEP), 0);
}
#endif

int main(void)
{
	const struct CMUnitTest tests[] = {
		DEVICE_TEST(the_key_pool_runs_dry_and_sleeping_grows_it),
#if CAN_WATCH_CALLS
		DEVICE_TEST(nosleep_makes_no_allocation_or_system_call),
#endif
	};

	if (roi_setting_set("key-pool", "200"))
		return 1;
	return cmocka_run_group_tests(tests, NULL, NULL);
}
