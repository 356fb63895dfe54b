#include "cli/common/program.h"

#include <elf.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

/* Searches as execvp() does, for a file that allows `use`, which is a mode of access(). */
static bool find_program(const char *name, int use, char path[PATH_MAX], struct stat *file)
{
	const char *search = strchr(name, '/') ? "" : getenv("PATH");

	for (const char *at = search ? search : "/bin:/usr/bin";; at++) {
		int length = (int)strcspn(at, ":");

		snprintf(path, PATH_MAX, "%.*s%s%s", length, at, length ? "/" : "", name);
		if (!stat(path, file) && S_ISREG(file->st_mode) && !access(path, use))
			return true;
		at += length;
		if (!*at)
			return false;
	}
}

bool program_exists(const char *name)
{
	char path[PATH_MAX];
	struct stat file;

	return find_program(name, F_OK, path, &file);
}

static const char *privilege_obstacle(const char *path, const struct stat *file)
{
	if (file->st_mode & S_ISUID && file->st_uid != getuid())
		return "is set-user-ID";
	if (file->st_mode & S_ISGID && file->st_gid != getgid())
		return "is set-group-ID";
	if (getuid() != 0 && getxattr(path, "security.capability", NULL, 0) > 0)
		return "has file capabilities";
	return NULL;
}

static const char *format_obstacle(int fd)
{
	Elf64_Ehdr header;
	Elf64_Phdr segment;

	if (pread(fd, &header, sizeof(header), 0) != sizeof(header) ||
	    memcmp(header.e_ident, ELFMAG, SELFMAG) != 0)
		return NULL;
	if (header.e_ident[EI_CLASS] != ELFCLASS64)
		return "is a 32-bit program";
	for (size_t i = 0; i < header.e_phnum; i++) {
		off_t at = (off_t)(header.e_phoff + i * header.e_phentsize);

		if (pread(fd, &segment, sizeof(segment), at) != sizeof(segment) ||
		    segment.p_type == PT_INTERP)
			return NULL;
	}
	return "is statically linked";
}

const char *preload_obstacle(const char *name)
{
	char path[PATH_MAX];
	struct stat file;

	if (!find_program(name, X_OK, path, &file))
		return NULL;
	const char *obstacle = privilege_obstacle(path, &file);
	int fd = obstacle ? -1 : open(path, O_RDONLY | O_CLOEXEC);
	if (fd >= 0) {
		obstacle = format_obstacle(fd);
		close(fd);
	}
	return obstacle;
}
