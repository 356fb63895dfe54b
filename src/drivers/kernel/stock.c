#include "drivers/kernel/stock.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

struct stock stock;

bool stock_has_devices(void)
{
	/* A bare system call, since the verbs face answers the C library's for this path. */
	int fd = (int)syscall(SYS_openat, AT_FDCWD, "/sys/class/infiniband_verbs",
			      O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (fd < 0)
		return false;
	DIR *directory = fdopendir(fd);
	if (!directory) {
		close(fd);
		return false;
	}
	bool found = false;
	for (struct dirent *entry; !found && (entry = readdir(directory));)
		found = strncmp(entry->d_name, "uverbs", strlen("uverbs")) == 0;
	closedir(directory);
	return found;
}

static const struct {
	const char *name;
	size_t offset;
} calls[] = {{"__errno_location", offsetof(struct stock, errno_location)},
#define STOCK_ROW(name) {#name, offsetof(struct stock, name)},
	     STOCK_CALLS(STOCK_ROW)};

/* A child of fork() loads them again, because its parent's copies hold the parent's devices. */
roi_status stock_load(void)
{
	void *library = dlmopen(LM_ID_NEWLM, "librdmacm.so.1", RTLD_NOW);
	if (!library)
		return roi_driver_fail(ROI_NOT_SUPPORTED, "the kernel's devices need rdma-core: %s",
				       dlerror());
	for (size_t i = 0; i < sizeof(calls) / sizeof(calls[0]); i++) {
		void *call = dlsym(library, calls[i].name);
		if (!call) {
			dlclose(library);
			return roi_driver_fail(ROI_NOT_SUPPORTED, "the system's rdma-core lacks %s",
					       calls[i].name);
		}
		memcpy((char *)&stock + calls[i].offset, &call, sizeof(call));
	}
	return ROI_OK;
}

/* The second C library did not start this thread, so its character tables are not set for it. */
void stock_enter(void)
{
	stock.uselocale(LC_GLOBAL_LOCALE);
}

static roi_status status_of(int error)
{
	switch (error) {
	case EINVAL:
		return ROI_INVALID;
	case ENOMEM:
	case ENOSPC:
	case EMFILE:
	case ENFILE:
		return ROI_NO_RESOURCES;
	case EOPNOTSUPP:
	case EPROTONOSUPPORT:
	case ENOSYS:
		return ROI_NOT_SUPPORTED;
	case EBUSY:
		return ROI_BUSY;
	case EFAULT:
		return ROI_BAD_ADDRESS;
	case EPERM:
	case EACCES:
		return ROI_DENIED;
	case EADDRINUSE:
		return ROI_ADDRESS_IN_USE;
	case EADDRNOTAVAIL:
	case ENODEV:
		return ROI_ADDRESS_NOT_LOCAL;
	case ENETUNREACH:
	case EHOSTUNREACH:
		return ROI_UNREACHABLE;
	case ECONNREFUSED:
		return ROI_REFUSED;
	case ETIMEDOUT:
		return ROI_TIMEOUT;
	case EIO:
		return ROI_DEVICE_GONE;
	default:
		return ROI_FAILURE;
	}
}

roi_status stock_fail(const char *call, int error)
{
	if (error <= 0)
		error = *stock.errno_location();
	return roi_driver_fail(status_of(error), "%s: %s", call, strerror(error));
}

roi_status stock_check(const char *call, int result)
{
	return result == 0 ? ROI_OK : stock_fail(call, result);
}
