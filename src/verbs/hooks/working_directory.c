/* Having a directory of the tree's as the working directory.
 *
 * The real one is then a directory that was made and at once removed, whose name holds the path. So it
 * passes to children and through exec, nothing can be made in it, and nothing stays on disk. */
#include "verbs/hooks/hook.h"
#include "verbs/hooks/tree.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The name is MARK, the path with SEPARATOR for each slash, and END. */
#define MARK "/roi"
#define SEPARATOR "|"
#define END " XXXXXX"

enum { REAL_PATH_SIZE = 2 * TREE_PATH_SIZE };

/* It is never cleared, since a child of vfork() shares it and has a directory of its own. */
static atomic_bool may_be_inside;

static void replace(char *text, char from, char to)
{
	while ((text = strchr(text, from)))
		*text = to;
}

bool tree_working_directory(char path[TREE_PATH_SIZE])
{
	char real[REAL_PATH_SIZE] = "";

	if (LIKELY(!atomic_load_explicit(&may_be_inside, memory_order_relaxed)) ||
	    syscall(SYS_readlinkat, AT_FDCWD, "/proc/self/cwd", real, sizeof(real) - 1) < 0)
		return false;

	const char *name = strstr(real, MARK SEPARATOR);

	if (!name)
		return false;
	name += strlen(MARK);
	snprintf(path, TREE_PATH_SIZE, "%.*s", (int)strcspn(name, " "), name);
	replace(path, *SEPARATOR, '/');
	return tree_may_hold(path);
}

static int enter_under(const char *parent, const struct place *place)
{
	char real[REAL_PATH_SIZE];

	snprintf(real, sizeof(real), "%s" MARK "%s" END, parent, place->path);
	replace(real + strlen(parent) + 1, '/', *SEPARATOR);
	if (!mkdtemp(real))
		return -1;
	may_be_inside = true;

	int error = syscall(SYS_chdir, real) ? errno : 0;

	rmdir(real);
	return result_of(error);
}

static int enter(const struct place *place)
{
	if (place->node->kind != NODE_DIRECTORY)
		return result_of(ENOTDIR);
	/* A container may be unable to write either. */
	return enter_under("/dev/shm", place) ? enter_under("/tmp", place) : 0;
}

PATH_HOOK(int, chdir, (const char *path), (path), AT_FDCWD, 0, enter(&place))

HOOK(int, fchdir, int fd)
{
	struct place place;

	return fd >= 0 && tree_find(fd, &(const char *){""}, 0, &place) ? enter(&place)
									: NEXT(fchdir)(fd);
}

static char *give_path(const char *path, char *buffer, size_t size)
{
	if ((buffer || size) && strlen(path) >= size) {
		errno = ERANGE;
		return NULL;
	}
	if (!buffer)
		buffer = malloc(MAX(size, strlen(path) + 1));
	return buffer ? memcpy(buffer, path, strlen(path) + 1) : NULL;
}

HOOK(char *, getcwd, char *buffer, size_t size)
{
	char path[TREE_PATH_SIZE];

	return tree_working_directory(path) ? give_path(path, buffer, size)
					    : NEXT(getcwd)(buffer, size);
}

HOOK(char *, __getcwd_chk, char *buffer, size_t size, size_t room)
{
	return size <= room ? hook_getcwd(buffer, size) : NEXT(__getcwd_chk)(buffer, size, room);
}

HOOK(char *, get_current_dir_name, void)
{
	char path[TREE_PATH_SIZE];

	return tree_working_directory(path) ? strdup(path) : NEXT(get_current_dir_name)();
}

__attribute__((constructor)) static void start(void)
{
	char real[2];
	int error = errno;

	/* The kernel says that a directory has been removed before it looks at the room. */
	may_be_inside = syscall(SYS_getcwd, real, sizeof(real)) < 0 && errno == ENOENT;
	/* Signal handlers make these calls, and dlsym() is not safe there. */
	(void)NEXT(chdir);
	(void)NEXT(fchdir);
	errno = error;
}
