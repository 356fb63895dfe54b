/* Finding the tree's nodes by their paths. */
#include "verbs/hooks/tree.h"

#include "verbs/hooks/hook.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

struct walk {
	struct place *place; /* its node is NULL once the path has left the tree */
	bool follows_last;
	bool has_turned; /* at a link or a ".." that the real file system does not have */
};

static bool is_end(const struct node *node)
{
	return !node->name && !node->entry;
}

static bool is_ours(const struct place *place)
{
	return place->node && place->node->kind != NODE_PASSAGE;
}

static bool is_named(const char *name, const char *step, size_t length)
{
	return strlen(name) == length && memcmp(name, step, length) == 0;
}

static bool append(struct place *place, const char *step, size_t length)
{
	size_t used = strlen(place->path);

	if (used + 1 + length >= TREE_PATH_SIZE)
		return false;
	place->path[used] = '/';
	*(char *)mempcpy(place->path + used + 1, step, length) = '\0';
	return true;
}

static void move_to(struct place *place, const struct node *node, unsigned index)
{
	place->node = node;
	place->index = index;
	if (node && node->per_device)
		place->device = index;
}

static void descend(struct place *place, const char *step, size_t length)
{
	char name[TREE_NAME_SIZE];

	for (const struct node *child = place->node->children; child && !is_end(child); child++) {
		if (child->name && is_named(child->name, step, length))
			return move_to(place, child, 0);
		for (unsigned index = 0; child->entry && child->entry(place->device, index, name);
		     index++)
			if (is_named(name, step, length))
				return move_to(place, child, index);
	}
	place->node = NULL;
}

/* Finds the node of `place->path`, which passes through no link. */
static void locate(struct place *place)
{
	size_t length;

	place->node = &tree_root;
	place->device = 0;
	for (const char *rest = place->path; place->node && *rest++; rest += length) {
		length = strcspn(rest, "/");
		descend(place, rest, length);
	}
}

static void ascend(struct place *place)
{
	char *last = strrchr(place->path, '/');

	if (last)
		*last = '\0';
	locate(place);
}

bool tree_read_link(const struct place *link, char target[TREE_TEXT_SIZE])
{
	return link->node->text(
		&(struct facts){.device = face_device(link->device), .index = link->device},
		link->index, target);
}

static bool take_steps(struct walk *walk, const char *steps);

static bool follow(struct walk *walk)
{
	char target[TREE_TEXT_SIZE];

	if (!tree_read_link(walk->place, target))
		return false;
	walk->has_turned = true;
	if (*target == '/')
		walk->place->path[0] = '\0';
	ascend(walk->place);
	return take_steps(&(struct walk){walk->place, .follows_last = true}, target);
}

/* False if the result is too long. */
static bool take_steps(struct walk *walk, const char *steps)
{
	struct place *place = walk->place;

	for (size_t length; *(steps += strspn(steps, "/")); steps += length) {
		length = strcspn(steps, "/");
		if (!place->node)
			return append(place, steps, strlen(steps));
		if (is_named("..", steps, length)) {
			walk->has_turned |= is_ours(place);
			ascend(place);
		} else if (!is_named(".", steps, length)) {
			if (!append(place, steps, length))
				return false;
			descend(place, steps, length);
		}
		if (place->node && place->node->kind == NODE_LINK &&
		    (walk->follows_last || steps[length]) && !follow(walk))
			return false;
	}
	return true;
}

/* Starts from `place->path`. What the verbs themselves open meanwhile is the host's. */
static bool find_from(struct place *place, const char **path, int flags)
{
	static _Thread_local bool finding;
	struct walk walk = {place, !(flags & AT_SYMLINK_NOFOLLOW), .has_turned = *place->path};

	if (finding)
		return false;
	finding = true;
	locate(place);

	bool arrived = take_steps(&walk, *path);

	finding = false;
	if (arrived && walk.has_turned && !is_ours(place))
		*path = *place->path ? place->path : "/";
	return arrived && is_ours(place);
}

bool tree_find_descriptor(int fd, const struct stat *status, struct place *place)
{
	return tree_descriptor_path(fd, status, place->path) &&
	       find_from(place, &(const char *){""}, 0);
}

/* False, and quickly, for a path that cannot lead into the tree. */
static bool find_start(int directory, const char *path, char start[TREE_PATH_SIZE])
{
	struct stat status;

	*start = '\0';
	if (*path == '/')
		return tree_may_hold(path);
	if (directory == AT_FDCWD)
		return *path && tree_working_directory(start);
	return directory >= 0 && tree_has_descriptors() &&
	       real_fstatat(directory, "", &status, AT_EMPTY_PATH) == 0 &&
	       tree_descriptor_path(directory, &status, start);
}

bool tree_find(int directory, const char **path, int flags, struct place *place)
{
	int error = errno;
	bool found =
		*path && find_start(directory, *path, place->path) && find_from(place, path, flags);

	errno = error;
	return found;
}

bool tree_child(const struct place *directory, unsigned position, struct place *child)
{
	char name[TREE_NAME_SIZE];

	*child = *directory;
	for (const struct node *node = directory->node->children; node && !is_end(node); node++) {
		if (node->name && position-- == 0) {
			move_to(child, node, 0);
			return append(child, node->name, strlen(node->name));
		}
		/* Only a run of devices has gaps. The others are long. */
		unsigned index = node->entry && !node->per_device ? position : 0;

		for (position -= index; node->entry && node->entry(directory->device, index, name);
		     index++)
			if (*name && position-- == 0) {
				move_to(child, node, index);
				return append(child, name, strlen(name));
			}
		/* A run comes last among its siblings. */
		if (node->entry)
			break;
	}
	return false;
}
