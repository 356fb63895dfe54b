/* Finding and loading the TLS module. */
#include "base/log.h"
#include "base/settings.h"
#include "stream/tls.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#define MODULE_NAME "roi/libroi-tls.so"

const struct tls_module *tls_module;
struct tls_credentials *tls_credentials;

static char complaint[2 * CAUSE_SIZE];

/* It lies beside libroi, which is not where this code is when the command runs it. */
static const struct tls_module *open_module(void)
{
	char origin[PATH_MAX], path[PATH_MAX + sizeof MODULE_NAME];
	void *library = dlopen("libroi.so.1", RTLD_LAZY | RTLD_NOLOAD), *module = NULL;

	if (library && dlinfo(library, RTLD_DI_ORIGIN, origin) == 0) {
		snprintf(path, sizeof path, "%s/" MODULE_NAME, origin);
		module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	}
	return module ? dlsym(module, TLS_MODULE_SYMBOL) : NULL;
}

static void load_files(const struct tls_settings *files)
{
	tls_module = open_module();
	if (!tls_module) {
		const char *error = dlerror();

		snprintf(complaint, sizeof complaint, "cannot load the TLS module: %s",
			 error ? error : "libroi is not loaded");
	} else if (strcmp(tls_module->version, ROI_VERSION) != 0) {
		snprintf(complaint, sizeof complaint, MODULE_NAME " is of roi %.32s, not " ROI_VERSION,
			 tls_module->version);
	} else {
		tls_credentials = tls_module->load(files, complaint, sizeof complaint);
	}
}

static void load(void)
{
	static struct tls_settings files;
	const struct settings *all = settings();
	int cancel_state;

	files = (struct tls_settings){all->tls_ca, all->tls_cert, all->tls_key, all->tls_names};

	const char *missing = !*files.ca ? "ca" : !*files.cert ? "cert" : !*files.key ? "key" : NULL;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	if (missing)
		snprintf(complaint, sizeof complaint,
			 "TLS needs all of tls-ca, tls-cert and tls-key, and tls-%s is not set",
			 missing);
	else if (strchr(files.names, '*'))
		snprintf(complaint, sizeof complaint,
			 "tls-names takes no wildcard: .example.com stands for every name under it");
	else if (*all->drivers)
		snprintf(complaint, sizeof complaint,
			 "the drivers setting cannot go with TLS: a plug-in sends in the clear");
	else if (all->link == LINK_SCTP)
		snprintf(complaint, sizeof complaint,
			 "the sctp link cannot go with TLS, which runs only on TCP: protect it with "
			 "IPsec");
	else
		load_files(&files);
	pthread_setcancelstate(cancel_state, NULL);
}

roi_status tls_start(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (!settings_want_tls())
		return ROI_OK;
	pthread_once(&once, load);
	return tls_credentials ? ROI_OK : fail(ROI_BAD_SETTING, "%s", complaint);
}

void tls_warn_of_doubts(void)
{
	if (tls_credentials && *complaint)
		log_warn("%s", complaint);
}

bool tls_covers(const union address *address)
{
	return !tls_credentials || tls_module->holds_address(tls_credentials, address);
}
