/* Small things that C lacks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PLURAL(count) ((count) == 1 ? "" : "s")
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define NEVER_INLINE static __attribute__((noinline))
#define COLD __attribute__((cold, noinline))

static inline void prefetch_to_write(const void *line)
{
#if defined(__x86_64__)
	/* The builtin fetches only to read unless the whole build targets newer processors. */
	__asm__("prefetchw (%0)" : : "r"(line));
#else
	__builtin_prefetch(line, 1);
#endif
}

static inline bool range_covers(uint64_t start, uint64_t size, uint64_t address, uint64_t length)
{
	return address >= start && length <= size && address - start <= size - length;
}

/* The smallest power of two that is at least `value`, which is at most 2^31. */
static inline uint32_t round_up_power_of_two(uint32_t value)
{
	return value <= 1 ? 1 : 1U << (32 - __builtin_clz(value - 1));
}
