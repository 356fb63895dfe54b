#include "cli/common/namespace.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

bool enter_namespace(pid_t member, const char *kind)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/ns/%s", member, kind);

	int fd = open(path, O_RDONLY | O_CLOEXEC);
	int error = fd < 0 || setns(fd, 0) ? errno : 0;

	if (fd >= 0)
		close(fd);
	errno = error;
	return !error;
}
