/* Loading and starting drivers. */
#include "base/module.h"
#include "base/settings.h"
#include "drivers/soft/driver.h"
#include "framework/core/sized.h"
#include "framework/host/registry.h"
#include "framework/host/vector.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Under the registry's start lock. */
static bool soft_started;
static size_t plugins_started; /* how far into the setting */

static roi_status check_plugin(const roi_driver *driver, const char *path)
{
	if (!driver)
		return fail(ROI_BAD_SETTING, "ROI_DRIVERS: %s defines no roi_driver_plugin", path);
	TRY(check_version(driver->version, path));
	if (driver->size < offsetof(roi_driver, start) + sizeof(driver->start) || !driver->name ||
	    !driver->ops || !driver->start)
		return fail(ROI_INVALID, "the driver in %s lacks its size, name, ops or start", path);
	return ROI_OK;
}

/* Not inlined, so that a program with no plug-in does not pay its stack. */
static COLD roi_status start_plugin(const char *next, size_t length)
{
	char name[PATH_MAX], path[2 * PATH_MAX];

	snprintf(name, sizeof(name), memchr(next, '/', length) ? "%.*s" : "libroi-driver-%.*s.so",
		 (int)length, next);
	locate_module(name, path, sizeof(path));
	void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	if (!module)
		return fail(ROI_BAD_SETTING, "ROI_DRIVERS: cannot load a driver: %s", dlerror());

	const roi_driver *driver = dlsym(module, "roi_driver_plugin");
	roi_status status = check_plugin(driver, path);
	if (status || !driver) {
		dlclose(module);
		return status;
	}
	return driver->start(driver);
}

roi_status drivers_start(void)
{
	const char *list = settings()->drivers;

	if (!soft_started)
		TRY(soft_driver_start(vector_loop, registry_count_resources));
	soft_started = true;
	while (list[plugins_started]) {
		const char *next = list + plugins_started;
		size_t length = strcspn(next, ",");

		TRY(start_plugin(next, length));
		plugins_started += length + (next[length] == ',');
	}
	return ROI_OK;
}

void drivers_forget(void)
{
	soft_started = false;
	plugins_started = 0;
}

roi_status roi_driver_fail(roi_status status, const char *format, ...)
{
	char message[CAUSE_SIZE];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(message, sizeof(message), format, arguments);
	va_end(arguments);
	return fail(status, "%s", message);
}
