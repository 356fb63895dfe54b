/* The entry becomes one short jump, written by one store, so a thread that is inside the system call
 * returns to code that has not changed. The jump leads to a nearby page, from which a long one goes on.
 */
#include "base/guest/detour.h"

#include "base/guest/reach.h"

#include <errno.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct long_jump {
	uint8_t code[8];
	void *target;
};

#if defined(__x86_64__)

#define REACH (INT64_C(2000) << 20)
#define LANDING_PAD "\xf3\x0f\x1e\xfa"		     /* endbr64 */
#define LONG_JUMP "\xff\x25\x02\x00\x00\x00\xcc\xcc" /* jmp *2(%rip) */

enum { SHORT_JUMP = 0xe9, SHORT_JUMP_SIZE = 5 };

static void *short_jump_target(const uint8_t *at)
{
	int32_t distance;

	memcpy(&distance, at + 1, sizeof distance);
	return *at == SHORT_JUMP ? (void *)(at + SHORT_JUMP_SIZE + distance) : NULL;
}

typedef uint64_t entry_word;

static entry_word with_short_jump(const uint8_t *at, const void *target)
{
	uint32_t distance = (uint32_t)((const uint8_t *)target - (at + SHORT_JUMP_SIZE));
	entry_word word;

	memcpy(&word, at, sizeof word);
	return word >> 40 << 40 | (uint64_t)distance << 8 | SHORT_JUMP;
}

/* A store within one cache line is atomic, aligned or not. */
static void store_entry(uint8_t *at, entry_word word)
{
	__asm__ volatile("movq %1, (%0)" : : "r"(at), "r"(word) : "memory");
}

/* movabs into %r11, and a jump through it. */
bool detour_is_marked(const void *function)
{
	return !memcmp(function, "\x49\xbb", 2) &&
	       !memcmp((const char *)function + 10, "\x41\xff\xe3", 3);
}

/* That, or the same through %rax. */
static void *absolute_jump_target(const uint8_t *at)
{
	void *target;

	memcpy(&target, at + 2, sizeof target);
	return detour_is_marked(at) || (!memcmp(at, "\x48\xb8", 2) && !memcmp(at + 10, "\xff\xe0", 2))
		       ? target
		       : NULL;
}

#elif defined(__aarch64__)

#define REACH (INT64_C(120) << 20)
#define LANDING_PAD "\x5f\x24\x03\xd5"		     /* bti c */
#define LONG_JUMP "\x50\x00\x00\x58\x00\x02\x1f\xd6" /* ldr x16, 8; br x16 */

static const uint32_t BRANCH = 0x14000000, BRANCH_DISTANCE = 0x03ffffff;

static void *short_jump_target(const uint8_t *at)
{
	uint32_t word = *(const uint32_t *)(const void *)at;

	return (word & ~BRANCH_DISTANCE) == BRANCH ? (void *)(at + ((int32_t)(word << 6) >> 4)) : NULL;
}

typedef uint32_t entry_word;

static entry_word with_short_jump(const uint8_t *at, const void *target)
{
	return BRANCH | ((uint32_t)(((const uint8_t *)target - at) >> 2) & BRANCH_DISTANCE);
}

static void store_entry(uint8_t *at, entry_word word)
{
	__atomic_store_n((entry_word *)(void *)at, word, __ATOMIC_RELEASE);
}

/* Four moves of 16 bits into a register, and a branch through it. */
static void *absolute_jump_target(const uint8_t *at)
{
	const uint32_t *words = (const uint32_t *)(const void *)at;
	uintptr_t target = 0;

	for (int i = 0; i < 4; i++) {
		if ((words[i] & 0xdf800000) != 0xd2800000)
			return NULL;
		target |= (uintptr_t)(words[i] >> 5 & 0xffff) << 16 * (words[i] >> 21 & 3);
	}
	return (words[4] & 0xfffffc1f) == 0xd61f0000 ? (void *)target : NULL;
}

bool detour_is_marked(const void *function)
{
	return absolute_jump_target(function);
}

#else
#error "detour.c does not know this processor"
#endif

enum { LANDING_PAD_SIZE = 4, SEARCH_STEP = 1 << 20 };

/* Every function that is diverted is libc's, so one page is near them all. */
static struct long_jump *jumps;
static size_t jump_count;

static uint8_t *entry_of(const void *function)
{
	return (uint8_t *)function +
	       (memcmp(function, LANDING_PAD, LANDING_PAD_SIZE) ? 0 : LANDING_PAD_SIZE);
}

void *detour_target(const void *function)
{
	const uint8_t *entry = entry_of(function);
	struct long_jump *jump = short_jump_target(entry);

	if (!jump)
		return absolute_jump_target(entry);
	return jumps && jump >= jumps && jump < jumps + jump_count ? jump->target : jump;
}

static void *map_at(uintptr_t hint, const void *near)
{
	uint8_t *page =
		mmap((void *)hint, 1, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (page == MAP_FAILED)
		return NULL;
	if (page - (const uint8_t *)near < REACH && (const uint8_t *)near - page < REACH)
		return page;
	munmap(page, 1);
	return NULL;
}

static void *map_near(const void *near)
{
	uintptr_t middle = (uintptr_t)near / SEARCH_STEP * SEARCH_STEP;
	void *page = map_at(0, near);

	for (uintptr_t distance = SEARCH_STEP; !page && distance < REACH; distance += SEARCH_STEP)
		if (!(page = map_at(middle - distance, near)))
			page = map_at(middle + distance, near);
	return page;
}

/* It stays executable throughout, since other threads may be in it. */
static bool set_writable(void *code, size_t length, bool writable)
{
	size_t skew = (uintptr_t)code % (size_t)getpagesize();

	if (!writable)
		__builtin___clear_cache(code, (char *)code + length);
	return !mprotect((char *)code - skew, skew + length,
			 PROT_READ | PROT_EXEC | (writable ? PROT_WRITE : 0));
}

/* Some processes may not make code writable, and others may not write through /proc. The first way is
 * preferred, since the kernel does not promise to copy with one store. */
static bool write_code(void *code, void *bytes, size_t length)
{
	if (!set_writable(code, length, true))
		return reach_by_force(code, bytes, length, true);
	if (length == sizeof(entry_word))
		store_entry(code, *(entry_word *)bytes);
	else
		memcpy(code, bytes, length);
	set_writable(code, length, false);
	return true;
}

static struct long_jump *long_jump_to(void *target, const void *near)
{
	for (size_t i = 0; i < jump_count; i++)
		if (jumps[i].target == target)
			return &jumps[i];
	if (!jumps && !(jumps = map_near(near))) {
		errno = ENOMEM;
		return NULL;
	}

	struct long_jump jump = {.target = target};

	memcpy(jump.code, LONG_JUMP, sizeof jump.code);
	return write_code(&jumps[jump_count], &jump, sizeof jump) ? &jumps[jump_count++] : NULL;
}

bool detour_install(void *function, void *replacement)
{
	uint8_t *entry = entry_of(function);
	struct long_jump *jump = long_jump_to(replacement, function);

	return jump &&
	       write_code(entry, &(entry_word){with_short_jump(entry, jump)}, sizeof(entry_word));
}
