#include "base/stack.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SIGNAL_BIT(number) (UINT64_C(1) << ((number)-1))

enum {
	/* The program's signal handlers run there too. */
	SPARE_SIZE = 1 << 20,
	/* valgrind takes a shorter jump of the stack pointer for a large frame. */
	GUARD_SIZE = 2 << 20,
	MAPPED_SIZE = GUARD_SIZE + SPARE_SIZE + GUARD_SIZE,
	LARGEST_MAIN_STACK = 64 << 20,
};

/* It lies at the top of its stack. A thread has several only if fibres yield inside our calls. */
struct spare {
	_Alignas(16) struct spare *next;
	char *mapping;
};

_Thread_local struct stack_range stack_of_thread;

static _Thread_local struct {
	bool is_measured, may_be_suspended;
	struct spare *spares;
} self __attribute__((tls_model("initial-exec")));

static pthread_key_t thread_end;
static bool has_thread_end;

/* The frame pointer leads debuggers and unwinders back to the caller's stack. */
void stack_switch(void *argument, void (*function)(void *), void *top);

#define DEFINE_SWITCH(code)                                                                   \
	__asm__(".pushsection .text\n.p2align 4\n.globl stack_switch\n.hidden stack_switch\n" \
		".type stack_switch, %function\nstack_switch:\n.cfi_startproc\n" code         \
		".cfi_endproc\n.size stack_switch, . - stack_switch\n.popsection")

#if defined(__x86_64__)
DEFINE_SWITCH("push %rbp\n"
	      ".cfi_def_cfa_offset 16\n"
	      ".cfi_offset %rbp, -16\n"
	      "mov %rsp, %rbp\n"
	      ".cfi_def_cfa_register %rbp\n"
	      "mov %rdx, %rsp\n"
	      "call *%rsi\n"
	      "leave\n"
	      ".cfi_def_cfa %rsp, 8\n"
	      "ret\n");
#elif defined(__aarch64__)
DEFINE_SWITCH("stp x29, x30, [sp, -16]!\n"
	      ".cfi_def_cfa_offset 16\n"
	      ".cfi_offset x29, -16\n"
	      ".cfi_offset x30, -8\n"
	      "mov x29, sp\n"
	      ".cfi_def_cfa_register x29\n"
	      "mov sp, x2\n"
	      "blr x1\n"
	      "mov sp, x29\n"
	      "ldp x29, x30, [sp], 16\n"
	      ".cfi_def_cfa sp, 0\n"
	      ".cfi_restore x29\n"
	      ".cfi_restore x30\n"
	      "ret\n");
#else
void stack_switch(void *argument, void (*function)(void *), void *top)
{
	(void)top;
	function(argument);
}
#endif

/* libc would read all of /proc/self/maps. The program's name lies at the very top. */
static struct stack_range main_stack(void)
{
	uintptr_t top = getauxval(AT_EXECFN);
	struct rlimit limit = {0};

	getrlimit(RLIMIT_STACK, &limit);

	uintptr_t length = MIN(MIN(limit.rlim_cur, LARGEST_MAIN_STACK), top);

	return (struct stack_range){top - length, length};
}

static struct stack_range thread_stack(void)
{
	pthread_attr_t attr;
	void *start = NULL;
	size_t length = 0;

	if (pthread_getattr_np(pthread_self(), &attr) == 0) {
		pthread_attr_getstack(&attr, &start, &length);
		pthread_attr_destroy(&attr);
	}
	return (struct stack_range){(uintptr_t)start, length};
}

static bool is_caught(int number)
{
	struct sigaction action;

	return !sigaction(number, NULL, &action) && action.sa_handler != SIG_DFL &&
	       action.sa_handler != SIG_IGN;
}

/* Collectors suspend a thread with a signal that has no other use, and catch it from their start. */
static bool catches_spare_signal(void)
{
	bool catches =
		is_caught(SIGPWR) || is_caught(SIGXCPU) || is_caught(SIGUSR1) || is_caught(SIGUSR2);

	for (int number = SIGRTMIN; !catches && number <= SIGRTMAX; number++)
		catches = is_caught(number);
	return catches;
}

static COLD void measure(void)
{
	int saved = errno;

	stack_of_thread = gettid() == getpid() ? main_stack() : thread_stack();
	self.may_be_suspended = catches_spare_signal();
	self.is_measured = true;
	errno = saved;
}

static void free_spares(void *unused)
{
	(void)unused;
	for (struct spare *spare; (spare = self.spares);) {
		self.spares = spare->next;
		munmap(spare->mapping, MAPPED_SIZE);
	}
}

static void make_key(void)
{
	has_thread_end = pthread_key_create(&thread_end, free_spares) == 0;
}

static COLD struct spare *make_spare(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	char *mapping =
		mmap(NULL, MAPPED_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);

	if (mapping == MAP_FAILED)
		return NULL;
	if (mprotect(mapping + GUARD_SIZE, SPARE_SIZE, PROT_READ | PROT_WRITE) != 0) {
		munmap(mapping, MAPPED_SIZE);
		return NULL;
	}
	pthread_once(&once, make_key);
	if (has_thread_end)
		pthread_setspecific(thread_end, &self);

	struct spare *spare = (struct spare *)(void *)(mapping + GUARD_SIZE + SPARE_SIZE) - 1;

	spare->mapping = mapping;
	return spare;
}

static struct spare *take_spare(void)
{
	struct spare *spare = self.spares;

	if (!spare)
		return make_spare();
	self.spares = spare->next;
	return spare;
}

static void call_on_spare(void (*function)(void *), void *argument)
{
	int saved = errno;
	struct spare *spare = take_spare();

	errno = saved;
	if (!spare) {
		function(argument);
		return;
	}
	stack_switch(argument, function, spare);
	spare->next = self.spares;
	self.spares = spare;
}

void stack_call(void (*function)(void *), void *argument)
{
	if (UNLIKELY(!self.is_measured))
		measure();
	if (stack_is_threads())
		function(argument);
	else
		call_on_spare(function, argument);
}

void stack_call_deep(void (*function)(void *), void *argument)
{
	/* The kernel kills a thread that raises one of these while it is blocked. */
	static const uint64_t blocked =
		~(SIGNAL_BIT(SIGSEGV) | SIGNAL_BIT(SIGBUS) | SIGNAL_BIT(SIGILL) | SIGNAL_BIT(SIGFPE) |
		  SIGNAL_BIT(SIGTRAP) | SIGNAL_BIT(SIGSYS));
	uint64_t before = 0;

	if (!self.is_measured || !stack_is_threads()) {
		function(argument);
		return;
	}
	/* These two calls would add a quarter to the latency under TLS. */
	if (self.may_be_suspended)
		syscall(SYS_rt_sigprocmask, SIG_BLOCK, &blocked, &before, sizeof before);
	call_on_spare(function, argument);
	if (self.may_be_suspended)
		syscall(SYS_rt_sigprocmask, SIG_SETMASK, &before, NULL, sizeof before);
}

struct formatting {
	char *text;
	size_t size;
	const char *format;
	va_list arguments;
};

static void format_now(void *argument)
{
	struct formatting *job = argument;

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
	/* NOLINTNEXTLINE(clang-analyzer-valist.Uninitialized) */
	vsnprintf(job->text, job->size, job->format, job->arguments);
#pragma GCC diagnostic pop
}

void stack_vformat(char *text, size_t size, const char *format, va_list arguments)
{
	struct formatting job = {.size = size, .format = format};

	/* Calls that promise to make no system call fail with plain text. */
	if (!strchr(format, '%') && strlen(format) < size) {
		memcpy(text, format, strlen(format) + 1);
		return;
	}
	job.text = text;
	va_copy(job.arguments, arguments);
	stack_call_deep(format_now, &job);
	va_end(job.arguments);
}

void stack_format(char *text, size_t size, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	stack_vformat(text, size, format, arguments);
	va_end(arguments);
}
