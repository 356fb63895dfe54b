/* Opening files by name. */
#include "verbs/hooks/hook.h"
#include "verbs/hooks/tree.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static mode_t mode_argument(int flags, va_list arguments)
{
	return (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, mode_t) : 0;
}

static int lookup_flags(int flags)
{
	return flags & O_NOFOLLOW ? AT_SYMLINK_NOFOLLOW : 0;
}

HOOK(int, open, const char *path, int flags, ...)
{
	struct place place;
	va_list arguments;

	va_start(arguments, flags);
	mode_t mode = mode_argument(flags, arguments);
	va_end(arguments);
	return tree_find(AT_FDCWD, &path, lookup_flags(flags), &place) ? tree_open(&place, flags)
								       : NEXT(open)(path, flags, mode);
}
HOOK_ALIAS(open64, open);

HOOK(int, openat, int directory, const char *path, int flags, ...)
{
	struct place place;
	va_list arguments;

	va_start(arguments, flags);
	mode_t mode = mode_argument(flags, arguments);
	va_end(arguments);
	if (tree_find(directory, &path, lookup_flags(flags), &place))
		return tree_open(&place, flags);
	return NEXT(openat)(directory, path, flags, mode);
}
HOOK_ALIAS(openat64, openat);

/* The forms that _FORTIFY_SOURCE calls. */

PATH_HOOK(int, __open_2, (const char *path, int flags), (path, flags), AT_FDCWD, lookup_flags(flags),
	  tree_open(&place, flags))
HOOK_ALIAS(__open64_2, __open_2);

PATH_HOOK(int, __openat_2, (int directory, const char *path, int flags), (directory, path, flags),
	  directory, lookup_flags(flags), tree_open(&place, flags))
HOOK_ALIAS(__openat64_2, __openat_2);

static FILE *open_stream(const struct place *place, const char *mode)
{
	int access = mode[0] == 'r' && !strchr(mode, '+') ? O_RDONLY : O_RDWR;

	/* A stream writes and closes inside libc, where a channel would not see it. */
	if (place->node->kind == NODE_CM_DEVICE) {
		errno = ENXIO;
		return NULL;
	}
	int fd = tree_open(place, access | (strchr(mode, 'e') ? O_CLOEXEC : 0));
	if (fd < 0)
		return NULL;
	FILE *stream = fdopen(fd, "r");
	if (!stream)
		close(fd);
	return stream;
}

PATH_HOOK(FILE *, fopen, (const char *path, const char *mode), (path, mode), AT_FDCWD, 0,
	  open_stream(&place, mode))
HOOK_ALIAS(fopen64, fopen);

/* Signal handlers make these calls, and dlsym() is not safe there. */
__attribute__((constructor)) static void find_definitions(void)
{
	(void)NEXT(open);
	(void)NEXT(openat);
	(void)NEXT(__open_2);
	(void)NEXT(__openat_2);
}
