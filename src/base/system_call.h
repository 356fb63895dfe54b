/* A system call by the bare instruction, which no library can interpose. */
#pragma once

#include <errno.h>

struct system_call {
	long number, arguments[6];
	long result; /* as the kernel gives it: a negative errno on failure */
};

/* It leaves errno alone. */
static inline long system_call_run(const struct system_call *call)
{
	/* All are read first, since a sanitizer's check of a later read would spoil the registers. */
	const long *in = call->arguments;
	long number = call->number, a = in[0], b = in[1], c = in[2], d = in[3], e = in[4], f = in[5];
#if defined(__x86_64__)
	register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
	long result = number;

	__asm__ volatile("syscall"
			 : "+a"(result)
			 : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
			 : "rcx", "r11", "memory");
#else
	register long result __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
	register long x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = f;
	register long x8 __asm__("x8") = number;

	__asm__ volatile("svc 0"
			 : "+r"(result)
			 : "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5), "r"(x8)
			 : "memory");
#endif
	return result;
}

/* Gives the kernel's result as libc does: -1 with errno on failure. */
static inline long with_errno(long result)
{
	enum { LAST_ERRNO = 4095 };

	if (result >= 0 || result < -LAST_ERRNO)
		return result;
	errno = (int)-result;
	return -1;
}

#define SYSTEM_CALL(number, ...) system_call_run(&(struct system_call){number, {__VA_ARGS__}, 0})
