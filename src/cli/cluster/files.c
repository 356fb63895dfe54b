/* Adding files to the cluster's view, with none on disk. */
#include "cli/cluster/cluster.h"
#include "cli/common/output.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#define PROGRAMS CLUSTER_DIRECTORY "/bin"
#define HOSTS_FILE CLUSTER_DIRECTORY "/hosts"

/* It is not emptied first, lest a reader find it so. With no mode it must exist. */
int write_file(const char *path, mode_t mode, const char *format, ...)
{
	int fd = open(path, O_WRONLY | O_CLOEXEC | (mode ? O_CREAT : 0), mode);
	va_list arguments;

	if (fd < 0)
		return errno;
	va_start(arguments, format);
	int length = vdprintf(fd, format, arguments);
	va_end(arguments);

	int error = length < 0 || (mode && ftruncate(fd, length)) ? errno : 0;

	close(fd);
	return error;
}

int mount_over(const char *target, const char *source)
{
	return mount(source, target, NULL, MS_BIND | MS_REC, NULL) ? errno : 0;
}

static int carry_over(int hidden, const char *directory, const char *name)
{
	char source[PATH_MAX], target[PATH_MAX], link[PATH_MAX] = "";
	struct stat status;

	snprintf(source, sizeof(source), "/proc/self/fd/%d/%s", hidden, name);
	snprintf(target, sizeof(target), "%s/%s", directory, name);
	/* One that has gone meanwhile, or that this user cannot reach, is not missed. */
	if (fstatat(hidden, name, &status, AT_SYMLINK_NOFOLLOW))
		return 0;
	if (S_ISLNK(status.st_mode))
		return readlinkat(hidden, name, link, sizeof(link) - 1) > 0 && symlink(link, target)
			       ? errno
			       : 0;
	if (S_ISDIR(status.st_mode) ? mkdir(target, 0755) : mknod(target, S_IFREG | 0644, 0))
		return errno;

	int error = mount_over(target, source);

	return error == ENOENT ? 0 : error;
}

int make_extensible(const char *directory)
{
	DIR *hidden = opendir(directory);

	if (!hidden)
		return errno;

	int error = mount("roi", directory, "tmpfs", MS_NOSUID | MS_NODEV, "mode=755") ? errno : 0;

	for (struct dirent *entry; !error && (entry = readdir(hidden));)
		if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
			error = carry_over(dirfd(hidden), directory, entry->d_name);
	closedir(hidden);
	return error;
}

/* A host's own name is on the first rail, so that rdma_cm finds a device by it. */
static int name_hosts(const struct plan *plan)
{
	FILE *hosts = fopen(HOSTS_FILE, "we");

	if (!hosts)
		return errno;
	fputs("127.0.0.1 localhost\n::1 localhost ip6-localhost\n", hosts);
	for (unsigned host = 1; host <= plan->hosts; host++)
		for (unsigned network = 0; network < plan->networks; network++) {
			char address[INET_ADDRSTRLEN];

			inet_ntop(AF_INET, (struct in_addr[]){address_of(host, network)}, address,
				  sizeof(address));
			fputs(address, hosts);
			if (network == FIRST_RAIL)
				fprintf(hosts, " " HOST_NAME, host);
			fprintf(hosts, " " HOST_NAME "-%s\n", host, plan->on[network].interface);
		}
	/* The name cache would answer from outside. */
	umount2("/run/nscd", MNT_DETACH);
	return fclose(hosts) ? errno : mount_over("/etc/hosts", HOSTS_FILE);
}

static int add_programs(void)
{
	const char *search = getenv("PATH");
	char self[PATH_MAX], *longer;

	if (!realpath("/proc/self/exe", self) || mkdir(PROGRAMS, 0755) ||
	    symlink(self, PROGRAMS "/roi") || symlink("ssh", PROGRAMS "/rsh") ||
	    asprintf(&longer, PROGRAMS ":%s", search ? search : "/bin:/usr/bin") < 0)
		return errno;

	int error = setenv("PATH", longer, true) ? errno : 0;

	free(longer);
	if (error || (error = write_file(PROGRAMS "/ssh", 0755,
					 "#!/bin/sh\nexec " PROGRAMS "/roi cluster " REMOTE_SHELL_VERB
					 " \"$@\"\n")))
		return error;
	/* Some launchers have its path built in. */
	error = mount_over("/usr/bin/ssh", PROGRAMS "/ssh");
	return error == ENOENT ? 0 : error;
}

static int save_environment(void)
{
	FILE *file = fopen(ENVIRONMENT_FILE, "we");

	if (!file)
		return errno;
	fchmod(fileno(file), 0600);
	for (char **entry = environ; *entry; entry++)
		fprintf(file, "%s%c", *entry, '\0');
	return fclose(file) ? errno : 0;
}

int make_shared_files(const struct plan *plan)
{
	int error = make_extensible("/run");

	/* Root's job may change its user. */
	if (error || (error = mkdir(CLUSTER_DIRECTORY, 0755) || mknod(CLUSTER_LEDGER, S_IFREG, 0) ||
					      chmod(CLUSTER_LEDGER, 0666)
				      ? errno
				      : 0))
		return complain(EXIT_FAILURE, "cannot make " CLUSTER_DIRECTORY ": %s", strerror(error));
	if ((error = name_hosts(plan)))
		return complain(EXIT_FAILURE, "cannot replace /etc/hosts: %s", strerror(error));
	if ((error = add_programs()) || (error = save_environment()))
		return complain(EXIT_FAILURE, "cannot stand in for ssh: %s", strerror(error));
	return EXIT_SUCCESS;
}
