/* Asking about files by name. */
#include "verbs/hooks/hook.h"
#include "verbs/hooks/tree.h"

#include <fcntl.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <unistd.h>

static int give_status(const struct place *place, struct stat *status)
{
	tree_status(place, status);
	return 0;
}

/* Each call in its two forms: see libc_has_stat(). */
#define STAT_HOOKS(name, old_name, parameters, arguments, directory, flags)   \
	DECLARE_HOOK(int, old_name, int version, UNPACK parameters);          \
	HOOK(int, name, UNPACK parameters)                                    \
	{                                                                     \
		struct place place;                                           \
                                                                              \
		return tree_find(directory, &path, flags, &place)             \
			       ? give_status(&place, status)                  \
			       : NEXT_STAT(name, old_name, UNPACK arguments); \
	}                                                                     \
	int hook_##old_name(int version, UNPACK parameters)                   \
	{                                                                     \
		(void)version;                                                \
		return hook_##name(UNPACK arguments);                         \
	}                                                                     \
	HOOK_ALIAS(name##64, name);                                           \
	HOOK_ALIAS(old_name##64, old_name)

STAT_HOOKS(stat, __xstat, (const char *path, struct stat *status), (path, status), AT_FDCWD, 0);
STAT_HOOKS(lstat, __lxstat, (const char *path, struct stat *status), (path, status), AT_FDCWD,
	   AT_SYMLINK_NOFOLLOW);
STAT_HOOKS(fstatat, __fxstatat, (int directory, const char *path, struct stat *status, int flags),
	   (directory, path, status, flags), directory, flags);

int real_fstatat(int directory, const char *path, struct stat *status, int flags)
{
	return NEXT_STAT(fstatat, __fxstatat, directory, path, status, flags);
}

HOOK(int, statx, int directory, const char *path, int flags, unsigned mask, struct statx *result)
{
	struct place place;
	struct stat status;

	if (!tree_find(directory, &path, flags, &place))
		return NEXT(statx)(directory, path, flags, mask, result);
	tree_status(&place, &status);
	*result = (struct statx){.stx_mask = STATX_BASIC_STATS,
				 .stx_blksize = (uint32_t)status.st_blksize,
				 .stx_nlink = (uint32_t)status.st_nlink,
				 .stx_mode = (uint16_t)status.st_mode,
				 .stx_ino = status.st_ino,
				 .stx_size = (uint64_t)status.st_size,
				 .stx_rdev_major = major(status.st_rdev),
				 .stx_rdev_minor = minor(status.st_rdev)};
	return 0;
}

/* Every user has the same rights, and R_OK, W_OK and X_OK are the mode's bits for others. */
static int check_access(const struct place *place, int wanted)
{
	struct stat status;

	tree_status(place, &status);
	return result_of((mode_t)wanted & ~status.st_mode & S_IRWXO ? EACCES : 0);
}

PATH_HOOK(int, access, (const char *path, int wanted), (path, wanted), AT_FDCWD, 0,
	  check_access(&place, wanted))

PATH_HOOK(int, euidaccess, (const char *path, int wanted), (path, wanted), AT_FDCWD, 0,
	  check_access(&place, wanted))
HOOK_ALIAS(eaccess, euidaccess);

PATH_HOOK(int, faccessat, (int directory, const char *path, int wanted, int flags),
	  (directory, path, wanted, flags), directory, flags, check_access(&place, wanted))

static char *give_path(const struct place *place, char *buffer)
{
	return buffer ? memcpy(buffer, place->path, strlen(place->path) + 1) : strdup(place->path);
}

PATH_HOOK(char *, canonicalize_file_name, (const char *path), (path), AT_FDCWD, 0,
	  give_path(&place, NULL))

HOOK(char *, realpath, const char *path, char *buffer)
{
	struct place place;

	/* Before glibc 2.36, dlsym() finds the old realpath(), which needs a buffer. */
	if (!buffer)
		return hook_canonicalize_file_name(path);
	return tree_find(AT_FDCWD, &path, 0, &place) ? give_path(&place, buffer)
						     : NEXT(realpath)(path, buffer);
}

HOOK(char *, __realpath_chk, const char *path, char *buffer, size_t size)
{
	struct place place;

	if (size >= sizeof(place.path) && tree_find(AT_FDCWD, &path, 0, &place))
		return give_path(&place, buffer);
	return NEXT(__realpath_chk)(path, buffer, size);
}

static ssize_t give_target(const struct place *place, char *buffer, size_t size)
{
	char target[TREE_TEXT_SIZE];

	if (place->node->kind != NODE_LINK || !tree_read_link(place, target))
		return result_of(EINVAL);
	size = MIN(size, strlen(target));
	memcpy(buffer, target, size);
	return (ssize_t)size;
}

PATH_HOOK(ssize_t, readlink, (const char *path, char *buffer, size_t size), (path, buffer, size),
	  AT_FDCWD, AT_SYMLINK_NOFOLLOW, give_target(&place, buffer, size))

PATH_HOOK(ssize_t, readlinkat, (int directory, const char *path, char *buffer, size_t size),
	  (directory, path, buffer, size), directory, AT_SYMLINK_NOFOLLOW,
	  give_target(&place, buffer, size))

/* The forms that _FORTIFY_SOURCE calls. */

HOOK(ssize_t, __readlink_chk, const char *path, char *buffer, size_t size, size_t room)
{
	return size <= room ? hook_readlink(path, buffer, size)
			    : NEXT(__readlink_chk)(path, buffer, size, room);
}

HOOK(ssize_t, __readlinkat_chk, int directory, const char *path, char *buffer, size_t size, size_t room)
{
	return size <= room ? hook_readlinkat(directory, path, buffer, size)
			    : NEXT(__readlinkat_chk)(directory, path, buffer, size, room);
}

/* `ls -l` asks for these. */

PATH_HOOK(ssize_t, getxattr, (const char *path, const char *name, void *value, size_t size),
	  (path, name, value, size), AT_FDCWD, 0, result_of(ENOTSUP))

PATH_HOOK(ssize_t, lgetxattr, (const char *path, const char *name, void *value, size_t size),
	  (path, name, value, size), AT_FDCWD, AT_SYMLINK_NOFOLLOW, result_of(ENOTSUP))

PATH_HOOK(ssize_t, llistxattr, (const char *path, char *list, size_t size), (path, list, size),
	  AT_FDCWD, AT_SYMLINK_NOFOLLOW, 0)

/* Signal handlers make these calls, and dlsym() is not safe there. */
__attribute__((constructor)) static void find_definitions(void)
{
	FIND_NEXT_STAT(stat, __xstat);
	FIND_NEXT_STAT(lstat, __lxstat);
	FIND_NEXT_STAT(fstatat, __fxstatat);
	(void)NEXT(access);
	(void)NEXT(faccessat);
	(void)NEXT(readlink);
	(void)NEXT(readlinkat);
}
