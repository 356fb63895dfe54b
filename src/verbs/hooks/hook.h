/* Standing in for functions of libc.
 *
 * The hooks run in every process under `roi run`, shells included. A call that is not about RDMA goes
 * straight on to the next definition, with no lock, allocation or system call added. */
#pragma once

#include "verbs/core/face.h"

#include <dlfcn.h>
#include <errno.h>
#include <gnu/libc-version.h>
#include <stdatomic.h>
#include <string.h>

static inline void *next_definition(_Atomic(void *) *cache, const char *name)
{
	void *function = atomic_load_explicit(cache, memory_order_relaxed);

	if (UNLIKELY(!function)) {
		function = dlsym(RTLD_NEXT, name);
		atomic_store_explicit(cache, function, memory_order_relaxed);
	}
	return function;
}

/* Starts the definition of hook_NAME(), which is exported as NAME. Going by another name in C keeps it
 * clear of the headers' inline forms, redirections and promises that no argument is NULL. */
#define HOOK(type, name, ...)                  \
	DECLARE_HOOK(type, name, __VA_ARGS__); \
	type hook_##name(__VA_ARGS__)
#define DECLARE_HOOK(type, name, ...)                               \
	static _Atomic(void *) next_##name __attribute__((unused)); \
	EXPORT type hook_##name(__VA_ARGS__) __asm__(#name)

/* The definition that the hook hides: libc's, or another preloaded library's. */
#define NEXT(name) ((__typeof__(&hook_##name))next_definition(&next_##name, #name))

/* Before glibc 2.33, stat() and its like are wrappers in the program, and libc has only forms such as
 * __xstat(), which take a version first. Since then, dlsym() does not find those. */
static inline bool libc_has_stat(void)
{
	static atomic_int answer; /* 0 until it is known */

	if (UNLIKELY(!answer))
		answer = strverscmp(gnu_get_libc_version(), "2.33") >= 0 ? 1 : -1;
	return answer > 0;
}

#ifdef __x86_64__
#define STAT_VERSION 1
#else
#define STAT_VERSION 0
#endif
#define NEXT_STAT(name, old_name, ...) \
	(libc_has_stat() ? NEXT(name)(__VA_ARGS__) : NEXT(old_name)(STAT_VERSION, __VA_ARGS__))
#define FIND_NEXT_STAT(name, old_name) (libc_has_stat() ? (void)NEXT(name) : (void)NEXT(old_name))

/* The whole hook on a call whose parameter `path` starts from `directory`, with `flags` as for
 * tree_find() (tree.h). For a file of the tree's its result is `in_tree`, which may use `place`. */
#define PATH_HOOK(type, name, parameters, arguments, directory, flags, in_tree)                   \
	HOOK(type, name, UNPACK parameters)                                                       \
	{                                                                                         \
		struct place place;                                                               \
                                                                                                  \
		return tree_find(directory, &path, flags, &place) ? (in_tree)                     \
								  : NEXT(name)(UNPACK arguments); \
	}
#define UNPACK(...) __VA_ARGS__

/* A second name for a hook, such as its large-file form. */
#define HOOK_ALIAS(alias_name, name)                                          \
	EXPORT __typeof__(hook_##name) hook_##alias_name __asm__(#alias_name) \
		__attribute__((alias(#name)))

_Static_assert(sizeof(long) == 8, "the large-file forms are taken to be the same as the plain ones");

/* A system call's result for 0 or an errno. */
static inline int result_of(int error)
{
	if (!error)
		return 0;
	errno = error;
	return -1;
}
