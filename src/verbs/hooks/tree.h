/* The files that a kernel RDMA driver would put in /dev and /sys. They are made up on demand from what
 * the verbs report. None is on disk, and none is a symbolic link.
 *
 * A path that is not in the tree goes to the real file system, so the host's own devices are left out
 * of listings but can still be reached by name. */
#pragma once

#include <stdbool.h>
#include <sys/stat.h>

enum { TREE_PATH_SIZE = 256, TREE_NAME_SIZE = 64, TREE_TEXT_SIZE = 128 };

enum node_kind { NODE_DIRECTORY, NODE_FILE, NODE_VERBS_DEVICE, NODE_CM_DEVICE };

struct node {
	const char *name; /* or NULL, with `entry` */
	enum node_kind kind;
	const struct node *children; /* ended by one with neither `name` nor `entry` */
	bool per_device; /* a run with one node for each device, which is `device` to all below */
	/* For a run of like nodes: names the one at `index`, or gives false past the last. */
	bool (*entry)(unsigned device, unsigned index, char name[TREE_NAME_SIZE]);
	/* A file's line, without its end. `index` is its place in a run. False if it has none now. */
	bool (*text)(unsigned device, unsigned index, char text[TREE_TEXT_SIZE]);
};

/* The directories that the tree adds, by their full paths. See nodes.c. */
extern const struct node tree_roots[];

/* The device number that librdmacm expects of /dev/infiniband/rdma_cm. */
dev_t tree_cm_number(void);

struct place {
	const struct node *node;
	unsigned device, index;
	char path[TREE_PATH_SIZE]; /* canonical */
};

/* Looks `*path` up as the *at() calls do. If it is not in the tree but was reached through it, as with
 * "..", `*path` becomes an absolute path in `place` for the real file system. errno is kept. */
bool tree_find(int directory, const char **path, struct place *place);

/* The same for a descriptor of one of the tree's directories, whose real status is given. */
bool tree_find_descriptor(int fd, const struct stat *status, struct place *place);

/* The entry of a directory at `position`, counting from 0; false past the last. */
bool tree_child(const struct place *directory, unsigned position, struct place *child);

void tree_status(const struct place *place, struct stat *status);

/* A descriptor as from open(), or -1 with errno. */
int tree_open(const struct place *place, int flags);

/* The file's true status, past the hooks. */
int real_fstatat(int directory, const char *path, struct stat *status, int flags);
