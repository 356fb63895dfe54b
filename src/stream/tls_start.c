/* Finding and loading the TLS module. */
#include "base/log.h"
#include "base/module.h"
#include "base/settings.h"
#include "stream/tls.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MODULE_NAME "roi/" TLS_MODULE

const struct tls_module *tls_module;
struct tls_credentials *tls_credentials;

static char complaint[2 * CAUSE_SIZE];

/* It lies beside libroi, which is not where this code is when the command runs it. */
static const struct tls_module *open_module(void)
{
	char origin[PATH_MAX], path[PATH_MAX + sizeof MODULE_NAME] = "";
	void *library = dlopen("libroi.so.1", RTLD_LAZY | RTLD_NOLOAD), *module = NULL;

	if (library && dlinfo(library, RTLD_DI_ORIGIN, origin) == 0) {
		snprintf(path, sizeof path, "%s/" MODULE_NAME, origin);
		module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	}

	const struct tls_module *found = module ? dlsym(module, TLS_MODULE_SYMBOL) : NULL;
	const char *error = found ? NULL : module_error(path);

	if (!found)
		snprintf(complaint, sizeof complaint, "cannot load the TLS module: %s",
			 error ? error : "libroi is not loaded");
	return found;
}

static void load_files(const struct tls_settings *files)
{
	if (!(tls_module = open_module()))
		return;
	if (strcmp(tls_module->version, ROI_VERSION) != 0) {
		snprintf(complaint, sizeof complaint, MODULE_NAME " is of roi %.32s, not " ROI_VERSION,
			 tls_module->version);
	} else {
		tls_credentials = tls_module->load(files, complaint, sizeof complaint);
	}
}

/* False if the item is no IP address. */
static bool write_address(const char *item, char text[INET6_ADDRSTRLEN])
{
	char host[NI_MAXHOST];
	const char *port;
	union address parsed = {0}, address;

	if (!address_split(item, host, &port) || port)
		return false;
	if (inet_pton(AF_INET, host, &parsed.v4.sin_addr) == 1)
		parsed.any.sa_family = AF_INET;
	else if (inet_pton(AF_INET6, host, &parsed.v6.sin6_addr) == 1)
		parsed.any.sa_family = AF_INET6;
	if (!address_from_sockaddr(&address, &parsed.any))
		return false;

	const void *bytes = address.any.sa_family == AF_INET ? (const void *)&address.v4.sin_addr
							     : &address.v6.sin6_addr;

	return inet_ntop(address.any.sa_family, bytes, text, INET6_ADDRSTRLEN) != NULL;
}

static void append(char *list, const char *item)
{
	sprintf(strchr(list, '\0'), "%s%s", *list ? "," : "", item);
}

/* An item that no certificate could match draws a complaint. */
static void sort_item(const char *item, char *names, char *addresses)
{
	char address[INET6_ADDRSTRLEN];

	if (write_address(item, address))
		append(addresses, address);
	else if (strchr(item, '*'))
		snprintf(complaint, sizeof complaint,
			 "tls-names takes no wildcard: .example.com stands for every name under it");
	else if (strpbrk(item, ":/%[] ") || !item[strspn(item, "0123456789.")])
		snprintf(complaint, sizeof complaint,
			 "tls-names holds \"%.64s\", which is neither a DNS name nor an IP address",
			 item);
	else
		append(names, item);
}

/* Parts tls-names into names and addresses, which last as long as the process. */
static void sort_names(const char *list, struct tls_settings *into)
{
	/* An address may grow, as "::1:1" does into "::0.1.0.1", but never threefold. */
	size_t room = 3 * strlen(list) + 1;
	char *names = calloc(2, room), item[NI_MAXHOST];

	if (!names) {
		snprintf(complaint, sizeof complaint, "out of memory for tls-names");
		return;
	}
	into->names = names;
	into->addresses = names + room;
	for (size_t length; *list; list += length + (list[length] == ',')) {
		length = strcspn(list, ",");
		snprintf(item, sizeof item, "%.*s", (int)length, list);
		sort_item(item, names, names + room);
	}
}

static void load(void)
{
	static struct tls_settings files;
	const struct settings *all = settings();
	int cancel_state;

	files = (struct tls_settings){.ca = all->tls_ca, .cert = all->tls_cert, .key = all->tls_key};
	sort_names(all->tls_names, &files);
	if (*complaint)
		return;

	const char *missing = !*files.ca ? "ca" : !*files.cert ? "cert" : !*files.key ? "key" : NULL;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	if (missing)
		snprintf(complaint, sizeof complaint,
			 "TLS needs all of tls-ca, tls-cert and tls-key, and tls-%s is not set",
			 missing);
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
