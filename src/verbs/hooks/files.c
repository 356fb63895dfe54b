/* Describing and opening the tree's nodes.
 *
 * An open file is a sealed memfd that holds its text. For other nodes it holds the path, and is known
 * by its mode. So descriptors need no table, and survive dup(). */
#include "verbs/cm/cm.h"
#include "verbs/hooks/hook.h"
#include "verbs/hooks/tree.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PATH_MARK = S_IFREG | S_ISVTX | 0511, FILE_SIZE = 4096 };

/* Until this is set, no descriptor needs a second look. */
static atomic_bool path_opened;

bool tree_has_descriptors(void)
{
	return atomic_load_explicit(&path_opened, memory_order_relaxed);
}

bool tree_descriptor_path(int fd, const struct stat *status, char path[TREE_PATH_SIZE])
{
	/* gVisor counts a link even to a memfd. */
	if (status->st_mode != PATH_MARK || (status->st_nlink && fcntl(fd, F_GET_SEALS) < F_SEAL_WRITE))
		return false;
	ssize_t length = pread(fd, path, TREE_PATH_SIZE - 1, 0);
	path[MAX(length, 0)] = '\0';
	return tree_may_hold(path);
}

/* FNV-1a. Tools that walk a tree take equal numbers for a loop. */
static ino_t inode_of(const char *path)
{
	uint64_t hash = UINT64_C(0xcbf29ce484222325);

	for (; *path; path++)
		hash = (hash ^ (uint8_t)*path) * UINT64_C(0x100000001b3);
	return hash >> 1 | 1;
}

void tree_status(const struct place *place, struct stat *status)
{
	*status =
		(struct stat){.st_ino = inode_of(place->path), .st_nlink = 1, .st_blksize = FILE_SIZE};
	switch (place->node->kind) {
	case NODE_PASSAGE:
	case NODE_DIRECTORY:
		status->st_mode = S_IFDIR | 0555;
		break;
	case NODE_FILE:
		status->st_mode = S_IFREG | 0444;
		status->st_size = FILE_SIZE;
		break;
	case NODE_LINK:
		status->st_mode = S_IFLNK | 0777;
		break;
	case NODE_VERBS_DEVICE:
	case NODE_CM_DEVICE:
		status->st_mode = S_IFCHR | 0666;
		status->st_rdev = tree_number(place);
		break;
	}
}

static int open_text(const char *text, mode_t mode, int flags)
{
	int fd = memfd_create("roi-sysfs", MFD_ALLOW_SEALING | (flags & O_CLOEXEC ? MFD_CLOEXEC : 0));

	if (fd < 0)
		return -1;
	if (pwrite(fd, text, strlen(text), 0) >= 0 && fchmod(fd, mode & ALLPERMS) == 0 &&
	    fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK) == 0)
		return fd;
	int error = errno;
	close(fd);
	return result_of(error);
}

static bool make_text(const struct place *place, char text[TREE_TEXT_SIZE])
{
	struct facts facts;

	if (!place->node->text || !facts_gather(place->device, &facts))
		return false;

	bool made = place->node->text(&facts, place->index, text);

	facts_end(&facts);
	return made;
}

static int open_file(const struct place *place, int flags)
{
	char made[TREE_TEXT_SIZE], line[TREE_TEXT_SIZE + 1];

	if ((flags & O_ACCMODE) != O_RDONLY)
		return result_of(EACCES);

	const char *text = make_text(place, made) ? made : place->node->fixed;

	if (!text)
		return result_of(EINVAL);
	snprintf(line, sizeof(line), "%s\n", text);
	return open_text(line, 0444, flags);
}

/* It reads as empty and refuses writes, so a command to the uverbs node fails: verbs come through the
 * library alone. */
static int open_path(const struct place *place, int flags)
{
	atomic_store_explicit(&path_opened, true, memory_order_relaxed);

	int fd = open_text(place->path, PATH_MARK, flags);

	if (fd >= 0)
		lseek(fd, 0, SEEK_END);
	return fd;
}

int tree_open(const struct place *place, int flags)
{
	enum node_kind kind = place->node->kind;

	if ((flags & O_CREAT) && (flags & O_EXCL))
		return result_of(EEXIST);
	if (kind == NODE_DIRECTORY)
		return (flags & O_ACCMODE) == O_RDONLY ? open_path(place, flags) : result_of(EISDIR);
	if (flags & O_DIRECTORY)
		return result_of(ENOTDIR);
	if (kind == NODE_LINK && !(flags & O_PATH))
		return result_of(ELOOP);
	if (kind == NODE_FILE)
		return open_file(place, flags);
	return kind == NODE_CM_DEVICE ? cm_open(flags, tree_number(place)) : open_path(place, flags);
}
