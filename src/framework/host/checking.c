/* Loading the checker, and putting it between the framework and each driver. */
#include "base/checker.h"
#include "base/module.h"
#include "base/settings.h"
#include "framework/host/registry.h"

#include <dlfcn.h>
#include <limits.h>

static const roi_driver_ops *driver_of(const void *handle)
{
	return &((const struct object *)handle)->device->adapter->unchecked_ops;
}

static void **record_of(const void *handle)
{
	return &((struct object *)handle)->check_record;
}

static const struct checker_host host = {driver_of, record_of, settings};

roi_status checking_start(void)
{
	char path[PATH_MAX];

	if (checker || !settings_want_checks())
		return ROI_OK;
	locate_module(CHECKER_MODULE, path, sizeof(path));

	void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	const struct checker *loaded = module ? dlsym(module, CHECKER_SYMBOL) : NULL;

	if (!loaded)
		return fail(ROI_BAD_SETTING, "ROI_CHECK: cannot load the checker: %s",
			    module_error(path));
	loaded->start(&host);
	checker = loaded;
	return ROI_OK;
}

void checking_wrap(struct adapter *adapter)
{
	if (!checker)
		return;
	adapter->unchecked_ops = adapter->ops;
	checker->wrap(&adapter->ops);
}
