/* The files that a kernel RDMA driver would put in /dev and /sys. They are made up on demand from what
 * the verbs report, and none is on disk. nodes.c describes them.
 *
 * A path that is not in the tree goes to the real file system, so the host's own devices are left out
 * of listings but can still be reached by name. */
#pragma once

#include "verbs/hooks/facts.h"

#include <stdbool.h>
#include <sys/stat.h>

enum { TREE_PATH_SIZE = 256, TREE_NAME_SIZE = 64, TREE_TEXT_SIZE = 256 };

enum node_kind {
	NODE_DIRECTORY,
	NODE_FILE,
	NODE_LINK,
	NODE_VERBS_DEVICE,
	NODE_CM_DEVICE,
	NODE_PASSAGE, /* a directory of the host's, on the way to some of ours */
};

struct node {
	const char *name; /* or NULL, with `entry` */
	enum node_kind kind;
	bool per_device; /* each of its run, and all below, concerns the device of its index */
	const struct node *children; /* ended by one with neither `name` nor `entry` */
	/* For a run of like nodes: names the one at `index`, or gives false past the last. An empty
	 * name is a gap. `device` is the one that the parent concerns. */
	bool (*entry)(unsigned device, unsigned index, char name[TREE_NAME_SIZE]);
	/* A file's line, without its end, or a link's target. `index` is its place in a run. False if
	 * it has none now, and `fixed` then stands in. A link is given only `facts->device`. */
	bool (*text)(struct facts *facts, unsigned index, char text[TREE_TEXT_SIZE]);
	const char *fixed;
};

extern const struct node tree_root;

/* A quick test, which the absolute path of everything in the tree passes. */
bool tree_may_hold(const char *path);

struct place {
	const struct node *node;
	unsigned device, index;
	char path[TREE_PATH_SIZE]; /* canonical; "" for the root */
};

dev_t tree_number(const struct place *device_node);

/* tree.c */

/* Looks `*path` up as the *at() calls do, with AT_SYMLINK_NOFOLLOW or not in `flags`. If it is not in
 * the tree but was reached through it, as with "..", `*path` becomes an absolute path in `place` for
 * the real file system. errno is kept. */
bool tree_find(int directory, const char **path, int flags, struct place *place);

/* The same for a descriptor from tree_open(), whose real status is given. */
bool tree_find_descriptor(int fd, const struct stat *status, struct place *place);

/* The entry of a directory at `position`, counting from 0; false past the last. */
bool tree_child(const struct place *directory, unsigned position, struct place *child);

bool tree_read_link(const struct place *link, char target[TREE_TEXT_SIZE]);

/* files.c */

void tree_status(const struct place *place, struct stat *status);

/* A descriptor as from open(), or -1 with errno. */
int tree_open(const struct place *place, int flags);

/* Whether tree_open() has given a descriptor that stands for its node, and the path of such a one. */
bool tree_has_descriptors(void);
bool tree_descriptor_path(int fd, const struct stat *status, char path[TREE_PATH_SIZE]);

/* working_directory.c. False if the working directory is a real one. It may change errno. */
bool tree_working_directory(char path[TREE_PATH_SIZE]);

/* status.c. The file's true status, past the hooks. */
int real_fstatat(int directory, const char *path, struct stat *status, int flags);
