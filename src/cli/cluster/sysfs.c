/* Real files for what the verbs face adds to /sys, for programs that do not ask libc.
 *
 * Paths here are relative to the root, so that they pass the face's hooks if it is preloaded too. */
#include "cli/cluster/cluster.h"

#include <errno.h>
#include <jansson.h>
#include <libgen.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

/* Each holds the text of the files, by their paths. */
struct mirror {
	json_t *before, *now;
	int error;
};

static bool is_kernels(const char *directory)
{
	struct statfs system;

	return !statfs(directory, &system) && system.f_type == SYSFS_MAGIC;
}

static int make_directory(const char *path)
{
	char copy[PATH_MAX];

	/* This host's own RDMA devices are hidden. */
	if (is_kernels(path))
		return mount("roi", path, "tmpfs", MS_NOSUID | MS_NODEV, "mode=755") ? errno : 0;
	snprintf(copy, sizeof(copy), "%s", path);

	const char *parent = dirname(copy);
	int error = is_kernels(parent)	   ? make_extensible(parent)
		    : access(parent, F_OK) ? make_directory(parent)
					   : 0;

	return error || !mkdir(path, 0755) || errno == EEXIST ? error : errno;
}

static int make(const char *path, mode_t type, const char *text)
{
	if (type == S_IFDIR)
		return make_directory(path);
	if (type == S_IFREG)
		return write_file(path, 0444, "%s\n", text);
	unlink(path);
	return symlink(text, path) ? errno : 0;
}

static void reflect(const char *path, mode_t type, const char *text, void *context)
{
	struct mirror *mirror = context;
	const char *before = json_string_value(json_object_get(mirror->before, ++path));
	int error = before && !strcmp(before, text) ? 0 : make(path, type, text);

	if (error)
		mirror->error = error;
	else
		json_object_set_new_nocheck(mirror->now, path, json_string_nocheck(text));
}

int mirror_sysfs(sysfs_tour *tour)
{
	static json_t *written;
	struct mirror mirror = {written, json_object(), 0};
	const char *path;
	json_t *text;

	umask(022);
	if (chdir("/") || !tour(reflect, &mirror)) {
		json_decref(mirror.now);
		return ENODEV;
	}
	json_object_foreach(written, path, text)
	{
		if (!json_object_get(mirror.now, path))
			unlink(path);
	}
	json_decref(written);
	written = mirror.now;
	return mirror.error;
}
