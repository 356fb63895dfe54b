/* A host's keeper, which makes the host and then keeps its sysfs true. */
#include "base/random.h"
#include "base/settings.h"
#include "cli/cluster/cluster.h"
#include "cli/common/launch.h"
#include "cli/common/module.h"
#include "cli/common/output.h"

#include <dlfcn.h>
#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

/* Each host has a tmpfs of its own here. */
#define OWN CLUSTER_DIRECTORY "/host"

enum { REFRESH_SECONDS = 1 };

static int mount_tmpfs(const char *target, const char *options)
{
	return mount("roi", target, "tmpfs", MS_NOSUID | MS_NODEV, options) ? errno : 0;
}

/* Libraries take processes with one boot id for neighbours, and would join them by shared memory. */
static int give_identity(unsigned host)
{
	char name[HOST_NAME_MAX];
	uint16_t id[8];

	random_fill(id, sizeof(id));
	if (sethostname(name, (size_t)snprintf(name, sizeof(name), HOST_NAME, host)))
		return errno;

	/* A container may have none. */
	if (!write_file(OWN "/hostname", 0444, "%s\n", name))
		mount_over("/etc/hostname", OWN "/hostname");

	int error = write_file(OWN "/boot_id", 0444, "%04x%04x-%04x-%04x-%04x-%04x%04x%04x\n", id[0],
			       id[1], id[2], id[3], id[4], id[5], id[6], id[7]);

	return error ? error : mount_over("/proc/sys/kernel/random/boot_id", OWN "/boot_id");
}

/* A sysfs shows the interfaces of the namespace in which it was mounted. */
static int show_own_interfaces(void)
{
	if (mkdir(OWN "/sys", 0755) ||
	    mount("sysfs", OWN "/sys", "sysfs", MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL))
		return errno;

	int error = mount_over("/sys/class/net", OWN "/sys/class/net");

	return error ? error : mount_over("/sys/devices/virtual/net", OWN "/sys/devices/virtual/net");
}

static int make_private_parts(unsigned host)
{
	if (unshare(CLONE_NEWNS | CLONE_NEWUTS | CLONE_NEWIPC))
		return explain_refusal("make a host's namespaces");
	mkdir(OWN, 0755);
	if ((errno = mount_tmpfs(OWN, "mode=755")) || (errno = give_identity(host)))
		return explain_refusal("give a host its name");
	if ((errno = mount_tmpfs("/dev/shm", "mode=1777")) && errno != ENOENT)
		return explain_refusal("mount /dev/shm");
	return (errno = show_own_interfaces()) ? explain_refusal("mount /sys") : EXIT_SUCCESS;
}

/* The keeper must not capture, report, inject faults or call a manager. */
static void keep_only_the_devices_settings(void)
{
	const struct setting *setting;

	for (size_t i = 0; (setting = setting_at(i)); i++)
		if (strcmp(setting->name, "nics") != 0 && strcmp(setting->name, "profile") != 0 &&
		    strcmp(setting->name, "ignore-env") != 0)
			unsetenv(setting_variable(setting).text);
}

static sysfs_tour *load_tour(void)
{
	char path[PATH_MAX];

	if (find_module(PRELOAD_NAME, path))
		return NULL;
	keep_only_the_devices_settings();

	void *face = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	sysfs_tour *tour = face ? (sysfs_tour *)dlsym(face, SYSFS_TOUR_NAME) : NULL;

	if (!tour)
		complain(EXIT_FAILURE, "cannot load the verbs: %s", dlerror());
	return tour;
}

int keep_host(const struct plan *plan, unsigned host, int ready)
{
	int status;

	prctl(PR_SET_NAME, CLUSTER_KEEPER_NAME);
	if ((status = connect_host(plan, host)) || (status = make_private_parts(host)))
		return status;

	sysfs_tour *tour = load_tour();

	if (!tour)
		return EXIT_FAILURE;

	int error = mirror_sysfs(tour);

	if (error || (error = write(ready, "", 1) == 1 ? 0 : errno))
		return complain(EXIT_FAILURE, "cannot write the sysfs of " HOST_NAME ": %s", host,
				strerror(error));
	close(ready);
	for (;;) {
		sleep(REFRESH_SECONDS);
		mirror_sysfs(tour);
	}
}
