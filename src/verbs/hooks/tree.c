/* Finding and opening the tree's nodes.
 *
 * An open file is a sealed memfd that holds its text. An open directory is one that holds its path, and
 * is known by its mode. So descriptors need no table, and survive dup(). */
#include "verbs/hooks/tree.h"

#include "verbs/cm/cm.h"
#include "verbs/hooks/hook.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum { DIRECTORY_MARK = S_IFREG | S_ISVTX | 0511, FILE_SIZE = 4096 };
enum { VERBS_MAJOR = 231, VERBS_MINOR = 192 };

/* Until this is set, no descriptor needs a second look. */
static atomic_bool directory_opened;

static bool is_end(const struct node *node)
{
	return !node->name && !node->entry;
}

static bool starts_with(const char *text, const char *prefix)
{
	return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool may_be_ours(const char *path)
{
	return (starts_with(path, "/sys/") || starts_with(path, "/dev/")) &&
	       (strstr(path, "/infiniband") || strstr(path, "/rdma_cm"));
}

/* Adds the steps of `steps` to the canonical `path`. False if the result is too long. */
static bool walk(char path[TREE_PATH_SIZE], const char *steps)
{
	size_t length = strlen(path);

	for (size_t step; *(steps += strspn(steps, "/")); steps += step) {
		step = strcspn(steps, "/");
		if (step == 2 && starts_with(steps, "..")) {
			while (length && path[--length] != '/')
				;
		} else if (step != 1 || *steps != '.') {
			if (length + 1 + step >= TREE_PATH_SIZE)
				return false;
			path[length] = '/';
			memcpy(path + length + 1, steps, step);
			length += 1 + step;
		}
	}
	path[length] = '\0';
	return true;
}

static bool is_named(const char *name, const char *step, size_t length)
{
	return strlen(name) == length && memcmp(name, step, length) == 0;
}

static bool descend(struct place *place, const char *step, size_t length)
{
	char name[TREE_NAME_SIZE];

	for (const struct node *child = place->node->children; child && !is_end(child); child++) {
		place->node = child;
		place->index = 0;
		if (child->name && is_named(child->name, step, length))
			return true;
		for (; child->entry && child->entry(place->device, place->index, name);
		     place->index++) {
			if (child->per_device)
				place->device = place->index;
			if (is_named(name, step, length))
				return true;
		}
	}
	return false;
}

static bool find_below(const struct node *root, struct place *place)
{
	size_t length = strlen(root->name);
	const char *rest = place->path + length;

	if (!starts_with(place->path, root->name) || (*rest && *rest != '/'))
		return false;
	place->node = root;
	place->device = place->index = 0;
	for (; *rest++; rest += length) {
		length = strcspn(rest, "/");
		if (!descend(place, rest, length))
			return false;
	}
	return true;
}

/* Finds the node of `place->path`. What the verbs themselves open meanwhile is the host's. */
static bool find_node(struct place *place)
{
	static _Thread_local bool finding;
	bool found = false;

	if (finding)
		return false;
	finding = true;
	for (const struct node *root = tree_roots; !found && !is_end(root); root++)
		found = find_below(root, place);
	finding = false;
	return found;
}

static bool read_directory_path(int fd, const struct stat *status, char path[TREE_PATH_SIZE])
{
	if (status->st_mode != DIRECTORY_MARK || status->st_nlink != 0)
		return false;
	ssize_t length = pread(fd, path, TREE_PATH_SIZE - 1, 0);
	path[MAX(length, 0)] = '\0';
	return may_be_ours(path);
}

bool tree_find_descriptor(int fd, const struct stat *status, struct place *place)
{
	return read_directory_path(fd, status, place->path) && find_node(place);
}

static bool find_relative(int directory, const char **path, struct place *place)
{
	struct stat status;

	if (real_fstatat(directory, "", &status, AT_EMPTY_PATH) != 0 ||
	    !read_directory_path(directory, &status, place->path) || !walk(place->path, *path))
		return false;
	*path = place->path[0] ? place->path : "/";
	return find_node(place);
}

static bool find_absolute(const char **path, struct place *place)
{
	place->path[0] = '\0';
	if (!walk(place->path, *path))
		return false;
	if (find_node(place))
		return true;
	if (strstr(*path, "/..") && place->path[0])
		*path = place->path;
	return false;
}

bool tree_find(int directory, const char **path, struct place *place)
{
	if (!*path)
		return false;
	bool absolute = **path == '/';
	if (absolute ? !may_be_ours(*path)
		     : directory < 0 || !atomic_load_explicit(&directory_opened, memory_order_relaxed))
		return false;
	int error = errno;
	bool found = absolute ? find_absolute(path, place) : find_relative(directory, path, place);
	errno = error;
	return found;
}

bool tree_child(const struct place *directory, unsigned position, struct place *child)
{
	char name[TREE_NAME_SIZE];

	*child = *directory;
	/* A run of nodes comes last among its siblings. */
	for (const struct node *node = directory->node->children; node && !is_end(node); node++) {
		child->node = node;
		if (node->entry) {
			child->index = position;
			if (node->per_device)
				child->device = position;
			return node->entry(child->device, position, name) && walk(child->path, name);
		}
		if (position-- == 0)
			return walk(child->path, node->name);
	}
	return false;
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
	case NODE_DIRECTORY:
		status->st_mode = S_IFDIR | 0555;
		break;
	case NODE_FILE:
		status->st_mode = S_IFREG | 0444;
		status->st_size = FILE_SIZE;
		break;
	case NODE_VERBS_DEVICE:
		status->st_mode = S_IFCHR | 0666;
		status->st_rdev = makedev(VERBS_MAJOR, VERBS_MINOR + place->device);
		break;
	case NODE_CM_DEVICE:
		status->st_mode = S_IFCHR | 0666;
		status->st_rdev = tree_cm_number();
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

static int open_file(const struct place *place, int flags)
{
	char text[TREE_TEXT_SIZE], line[TREE_TEXT_SIZE + 1];

	if ((flags & O_ACCMODE) != O_RDONLY)
		return result_of(EACCES);
	if (!place->node->text(place->device, place->index, text))
		return result_of(EINVAL);
	snprintf(line, sizeof(line), "%s\n", text);
	return open_text(line, 0444, flags);
}

static int open_directory(const struct place *place, int flags)
{
	if ((flags & O_ACCMODE) != O_RDONLY)
		return result_of(EISDIR);
	atomic_store_explicit(&directory_opened, true, memory_order_relaxed);
	return open_text(place->path, DIRECTORY_MARK, flags);
}

int tree_open(const struct place *place, int flags)
{
	enum node_kind kind = place->node->kind;

	if ((flags & O_CREAT) && (flags & O_EXCL))
		return result_of(EEXIST);
	if (kind == NODE_DIRECTORY)
		return open_directory(place, flags);
	if (flags & O_DIRECTORY)
		return result_of(ENOTDIR);
	if (kind == NODE_FILE)
		return open_file(place, flags);
	if (kind == NODE_CM_DEVICE)
		return cm_open(flags, tree_cm_number());
	/* The node is there for programs that check it. Verbs come through the library alone. */
	return result_of(ENXIO);
}
