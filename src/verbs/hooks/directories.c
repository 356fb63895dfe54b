/* Listing directories. A DIR of the tree's comes from a fixed pool, so its address tells it from
 * libc's. */
#include "verbs/hooks/hook.h"
#include "verbs/hooks/tree.h"

#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_LISTINGS = 64, DOT_ENTRIES = 2 };

struct listing {
	atomic_bool in_use;
	int fd;
	unsigned position;
	struct place place;
	struct dirent entry;
};

static struct listing listings[MAX_LISTINGS];

static struct listing *listing_of(DIR *stream)
{
	return (uintptr_t)stream - (uintptr_t)listings < sizeof(listings) ? (void *)stream : NULL;
}

static DIR *start_listing(int fd, const struct place *place)
{
	for (struct listing *listing = listings; listing < listings + MAX_LISTINGS; listing++) {
		if (atomic_exchange(&listing->in_use, true))
			continue;
		listing->fd = fd;
		listing->position = 0;
		listing->place = *place;
		return (DIR *)listing;
	}
	errno = EMFILE;
	return NULL;
}

static bool read_entry(const struct place *directory, unsigned position, struct dirent *entry)
{
	struct place child = *directory;
	struct stat status;
	const char *name = position == 0 ? "." : "..";

	if (position >= DOT_ENTRIES) {
		if (!tree_child(directory, position - DOT_ENTRIES, &child))
			return false;
		name = strrchr(child.path, '/') + 1;
	}
	int error = errno;
	tree_status(&child, &status);
	errno = error;
	entry->d_ino = status.st_ino;
	entry->d_off = position + 1;
	entry->d_reclen = (unsigned short)(offsetof(struct dirent, d_name) + strlen(name) + 1);
	entry->d_type = (unsigned char)IFTODT(status.st_mode);
	memcpy(entry->d_name, name, strlen(name) + 1);
	return true;
}

static struct dirent *next_entry(struct listing *listing, struct dirent *entry)
{
	if (!read_entry(&listing->place, listing->position, entry))
		return NULL;
	listing->position++;
	return entry;
}

HOOK(DIR *, opendir, const char *path)
{
	struct place place;

	if (!tree_find(AT_FDCWD, &path, 0, &place))
		return NEXT(opendir)(path);
	int fd = tree_open(&place, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (fd < 0)
		return NULL;
	DIR *stream = start_listing(fd, &place);
	if (!stream)
		close(fd);
	return stream;
}

HOOK(DIR *, fdopendir, int fd)
{
	struct place place;
	const char *itself = "";

	return tree_find(fd, &itself, 0, &place) ? start_listing(fd, &place) : NEXT(fdopendir)(fd);
}

HOOK(int, closedir, DIR *stream)
{
	struct listing *listing = listing_of(stream);

	if (!listing)
		return NEXT(closedir)(stream);
	int fd = listing->fd;
	atomic_store(&listing->in_use, false);
	return close(fd);
}

HOOK(struct dirent *, readdir, DIR *stream)
{
	struct listing *listing = listing_of(stream);

	return listing ? next_entry(listing, &listing->entry) : NEXT(readdir)(stream);
}
HOOK_ALIAS(readdir64, readdir);

HOOK(int, readdir_r, DIR *stream, struct dirent *entry, struct dirent **result)
{
	struct listing *listing = listing_of(stream);

	if (!listing)
		return NEXT(readdir_r)(stream, entry, result);
	*result = next_entry(listing, entry);
	return 0;
}
HOOK_ALIAS(readdir64_r, readdir_r);

HOOK(int, dirfd, DIR *stream)
{
	struct listing *listing = listing_of(stream);

	return listing ? listing->fd : NEXT(dirfd)(stream);
}

HOOK(long, telldir, DIR *stream)
{
	struct listing *listing = listing_of(stream);

	return listing ? listing->position : NEXT(telldir)(stream);
}

HOOK(void, seekdir, DIR *stream, long position)
{
	struct listing *listing = listing_of(stream);

	if (listing)
		listing->position = (unsigned)position;
	else
		NEXT(seekdir)(stream, position);
}

HOOK(void, rewinddir, DIR *stream)
{
	struct listing *listing = listing_of(stream);

	if (listing)
		listing->position = 0;
	else
		NEXT(rewinddir)(stream);
}

/* scandir() lists directories inside libc, past the hooks above. */

typedef int entry_filter(const struct dirent *);
typedef int entry_order(const struct dirent **, const struct dirent **);

static bool keep_entry(struct dirent ***kept, int count, const struct dirent *entry)
{
	struct dirent **grown = reallocarray(*kept, (size_t)count + 1, sizeof(*grown));

	if (!grown)
		return false;
	*kept = grown;
	grown[count] = malloc(sizeof(*entry));
	return grown[count] && memcpy(grown[count], entry, entry->d_reclen);
}

static int compare_entries(const void *a, const void *b, void *order)
{
	return ((entry_order *)order)((const struct dirent **)a, (const struct dirent **)b);
}

static int scan(const struct place *directory, struct dirent ***result, entry_filter *filter,
		entry_order *order)
{
	struct dirent **kept = NULL;
	struct dirent entry;
	int count = 0;

	for (unsigned position = 0; read_entry(directory, position, &entry); position++) {
		if (filter && !filter(&entry))
			continue;
		if (!keep_entry(&kept, count, &entry)) {
			while (count)
				free(kept[--count]);
			free(kept);
			return result_of(ENOMEM);
		}
		count++;
	}
	if (order && count)
		qsort_r(kept, (size_t)count, sizeof(*kept), compare_entries, (void *)order);
	*result = kept;
	return count;
}

HOOK(int, scandir, const char *path, struct dirent ***result, entry_filter *filter, entry_order *order)
{
	struct place place;

	if (!tree_find(AT_FDCWD, &path, 0, &place))
		return NEXT(scandir)(path, result, filter, order);
	return place.node->kind == NODE_DIRECTORY ? scan(&place, result, filter, order)
						  : result_of(ENOTDIR);
}
HOOK_ALIAS(scandir64, scandir);

/* So does glob(), unless it is given the calls to use. */

typedef int glob_error(const char *path, int error);

static void close_for_glob(void *stream)
{
	hook_closedir(stream);
}

HOOK(int, glob, const char *pattern, int flags, glob_error *on_error, glob_t *result)
{
	char directory[TREE_PATH_SIZE];

	if (!pattern || !result || (flags & GLOB_ALTDIRFUNC) ||
	    !(*pattern == '/' ? tree_may_hold(pattern) : tree_working_directory(directory)))
		return NEXT(glob)(pattern, flags, on_error, result);
	result->gl_opendir = (void *(*)(const char *))hook_opendir;
	result->gl_readdir = (struct dirent * (*)(void *)) hook_readdir;
	result->gl_closedir = close_for_glob;
	result->gl_stat = stat;
	result->gl_lstat = lstat;
	return NEXT(glob)(pattern, flags | GLOB_ALTDIRFUNC, on_error, result);
}
HOOK_ALIAS(glob64, glob);
