/* A system call by the bare instruction, which no library can interpose. */
#pragma once

struct system_call {
	long number, arguments[6];
	long result; /* as the kernel gives it: a negative errno on failure */
};

/* It leaves errno alone. */
static inline long system_call_run(const struct system_call *call)
{
	const long *in = call->arguments;
#if defined(__x86_64__)
	register long r10 __asm__("r10") = in[3], r8 __asm__("r8") = in[4], r9 __asm__("r9") = in[5];
	long result = call->number;

	__asm__ volatile("syscall"
			 : "+a"(result)
			 : "D"(in[0]), "S"(in[1]), "d"(in[2]), "r"(r10), "r"(r8), "r"(r9)
			 : "rcx", "r11", "memory");
#else
	register long result __asm__("x0") = in[0], x1 __asm__("x1") = in[1], x2 __asm__("x2") = in[2];
	register long x3 __asm__("x3") = in[3], x4 __asm__("x4") = in[4], x5 __asm__("x5") = in[5];
	register long x8 __asm__("x8") = call->number;

	__asm__ volatile("svc 0"
			 : "+r"(result)
			 : "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5), "r"(x8)
			 : "memory");
#endif
	return result;
}

#define SYSTEM_CALL(number, ...) system_call_run(&(struct system_call){number, {__VA_ARGS__}, 0})
