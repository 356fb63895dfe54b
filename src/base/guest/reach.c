/* The kernel has no call that updates 64 bits atomically. So a handler of faults is in place for just
 * that instruction, and gives the program every signal but its own. This file is never instrumented,
 * since a sanitizer does not know of that handler. */
#include "base/guest/reach.h"

#include "base/fd.h"
#include "base/guest/intercept.h"
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static const char memory_path[] = "/proc/thread-self/mem";
static struct kept_file kept;

void reach_start(void)
{
	fd_keep(&kept, memory_path, O_RDWR);
}

bool reach_by_force(void *memory, void *bytes, size_t length, bool to_memory)
{
	bool is_kept = fd_is_kept(&kept);
	int fd = is_kept ? kept.fd : fd_open(memory_path, O_RDWR);
	long copied = FD_USE(fd, SYSTEM_CALL(to_memory ? SYS_pwrite64 : SYS_pread64, number,
					     (long)bytes, (long)length, (long)memory));

	if (!is_kept)
		fd_close(fd);
	return copied == (long)length;
}

bool reach_through_file(void *memory, void *bytes, size_t length, bool to_memory)
{
	long from = (long)(to_memory ? bytes : memory), to = (long)(to_memory ? memory : bytes);
	int fd = FD_OWN(memfd_create("roi-copy", MFD_CLOEXEC));
	bool is_done =
		FD_USE(fd, SYSTEM_CALL(SYS_pwrite64, number, from, (long)length, 0)) == (long)length &&
		FD_USE(fd, SYSTEM_CALL(SYS_pread64, number, to, (long)length, 0)) == (long)length;

	fd_close(fd);
	return is_done;
}

/* An emulator such as qemu-user says yes to any advice, even about the page at 0. */
bool reach_can_populate(void)
{
	static atomic_int answer; /* 0 until it is known */

	if (!answer)
		answer = SYSTEM_CALL(SYS_madvise, 0, 1, MADV_POPULATE_READ) == -ENOMEM ? 1 : -1;
	return answer > 0;
}

/* libc's own, which a sanitizer or a JVM's libjsig does not stand in for. */
int __sigaction(int signal, const struct sigaction *action, struct sigaction *old);

/* The instructions that may fault. They go on from `end` if they do. */
static volatile struct {
	uintptr_t start, end;
} risky;

static struct sigaction programs_segv, programs_bus;

#if defined(__x86_64__)

#define PROGRAM_COUNTER(context) ((context)->uc_mcontext.gregs[REG_RIP])

/* Stores `desired` if the word is `*found`, and sets that to what it was. False if it faults. */
NEVER_INLINE bool compare_and_swap(uint64_t *word, uint64_t *found, uint64_t desired)
{
	bool is_done = false;

	__asm__ volatile("leaq 1f(%%rip), %%rdx; movq %%rdx, %[start]\n"
			 "leaq 2f(%%rip), %%rdx; movq %%rdx, %[end]\n"
			 "1: lock cmpxchgq %[desired], %[word]\n"
			 "movb $1, %[is_done]\n"
			 "2:"
			 : "+&a"(*found), [word] "+m"(*word), [is_done] "+&q"(is_done),
			   [start] "=m"(risky.start), [end] "=m"(risky.end)
			 : [desired] "r"(desired)
			 : "rdx", "cc", "memory");
	return is_done;
}

#else

#define PROGRAM_COUNTER(context) ((context)->uc_mcontext.pc)

NEVER_INLINE bool compare_and_swap(uint64_t *word, uint64_t *found, uint64_t desired)
{
	uint64_t expected = *found;
	unsigned is_done = 0;

	__asm__ volatile("adr x9, 1f; str x9, %[start]\n"
			 "adr x9, 3f; str x9, %[end]\n"
			 "1: ldaxr %[found], %[word]\n"
			 "cmp %[found], %[expected]\n"
			 "b.ne 2f\n"
			 "stlxr w9, %[desired], %[word]\n"
			 "cbnz w9, 1b\n"
			 "2: mov %w[is_done], #1\n"
			 "3:"
			 : [found] "+&r"(*found), [word] "+Q"(*word), [is_done] "+&r"(is_done),
			   [start] "=Q"(risky.start), [end] "=Q"(risky.end)
			 : [expected] "r"(expected), [desired] "r"(desired)
			 : "x9", "cc", "memory");
	return is_done;
}

#endif

static struct sigaction *programs_action(int signal)
{
	return signal == SIGSEGV ? &programs_segv : &programs_bus;
}

static void set_mask(const void *mask, void *old)
{
	SYSTEM_CALL(SYS_rt_sigprocmask, SIG_SETMASK, (long)mask, (long)old, sizeof(uint64_t));
}

/* Does what the kernel would have done. */
static void pass_on(int signal, siginfo_t *info, ucontext_t *context)
{
	struct sigaction action = *programs_action(signal);
	bool has_handler = action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;

	if (action.sa_handler == SIG_IGN && info->si_code <= 0)
		return;
	if (!has_handler || (unsigned)action.sa_flags & SA_RESETHAND)
		__sigaction(signal, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
	if (!has_handler) {
		SYSTEM_CALL(SYS_rt_tgsigqueueinfo, getpid(), gettid(), signal, (long)info);
		return;
	}
	if (!(action.sa_flags & SA_NODEFER))
		sigaddset(&action.sa_mask, signal);
	sigorset(&action.sa_mask, &action.sa_mask, &context->uc_sigmask);
	set_mask(&action.sa_mask, NULL);
	if (action.sa_flags & SA_SIGINFO)
		action.sa_sigaction(signal, info, context);
	else
		action.sa_handler(signal);
}

static void on_fault(int signal, siginfo_t *info, void *opaque)
{
	ucontext_t *context = opaque;
	uintptr_t at = (uintptr_t)PROGRAM_COUNTER(context);

	if (info->si_code > 0 && at >= risky.start && at < risky.end)
		PROGRAM_COUNTER(context) = (__typeof__(PROGRAM_COUNTER(context)))risky.end;
	else
		pass_on(signal, info, context);
}

/* The program's is noted first, since another thread may fault at once. Ours is in place already in a
 * child that was forked meanwhile, or if the program has put back what it found. */
static void borrow(int signal)
{
	static const struct sigaction ours = {.sa_sigaction = on_fault,
					      .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
	struct sigaction found;

	for (int installs = 0; installs <= 1; installs++)
		if (!__sigaction(signal, installs ? &ours : NULL, &found) &&
		    found.sa_sigaction != on_fault)
			*programs_action(signal) = found;
}

static void give_back(int signal)
{
	struct sigaction found;

	if (!__sigaction(signal, programs_action(signal), &found) && found.sa_sigaction != on_fault)
		__sigaction(signal, &found, NULL);
}

bool reach_word(uint64_t *word, word_update *update, const void *context, uint64_t *original)
{
	uint64_t all_but_faults = ~(UINT64_C(1) << (SIGSEGV - 1) | UINT64_C(1) << (SIGBUS - 1));
	uint64_t mask = 0, expected;
	bool is_reached;

	set_mask(&all_but_faults, &mask);
	borrow(SIGSEGV);
	borrow(SIGBUS);
	/* A wrong guess reads the word. */
	*original = 0;
	do {
		expected = *original;
		is_reached = compare_and_swap(word, original, update(context, expected));
	} while (is_reached && *original != expected);
	give_back(SIGBUS);
	give_back(SIGSEGV);
	set_mask(&mask, NULL);
	return is_reached;
}
