/* Telling the user what keeps them from making namespaces. */
#include "cli/cluster/cluster.h"
#include "cli/common/output.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static const struct obstacle {
	const char *group, *name;
	int closed; /* the first digit of a value that refuses */
	const char *open;
} obstacles[] = {
	{"kernel", "apparmor_restrict_unprivileged_userns", '1', "0"},
	{"kernel", "unprivileged_userns_clone", '0', "1"},
	{"user", "max_user_namespaces", '0', "10000"},
	{"user", "max_net_namespaces", '0', "10000"},
};

static bool is_in_the_way(const struct obstacle *obstacle)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "/proc/sys/%s/%s", obstacle->group, obstacle->name);

	FILE *file = fopen(path, "re");
	bool closed = file && fgetc(file) == obstacle->closed;

	if (file)
		fclose(file);
	return closed;
}

int explain_refusal(const char *step)
{
	int error = errno;

	complain(EXIT_FAILURE, "cannot %s: %s", step,
		 error == ENOSPC ? "a limit in /proc/sys/user is reached" : strerror(error));
	if (error != EPERM && error != EACCES && error != ENOSPC)
		return EXIT_FAILURE;
	complain(EXIT_FAILURE, "a cluster is made of user namespaces, which are restricted here");
	for (const struct obstacle *obstacle = obstacles; obstacle < obstacles + COUNT_OF(obstacles);
	     obstacle++)
		if (is_in_the_way(obstacle))
			complain(EXIT_FAILURE, "on the host, run: sudo sysctl %s.%s=%s",
				 obstacle->group, obstacle->name, obstacle->open);
	return complain(EXIT_FAILURE,
			"in Docker, start the container with: --security-opt seccomp=unconfined "
			"--security-opt apparmor=unconfined --security-opt systempaths=unconfined");
}
