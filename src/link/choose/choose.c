/* Ports and dialling, over the transport that the settings choose. */
#include "link/link.h"

#include "base/fd.h"
#include "base/module.h"
#include "link/module.h"
#include "stream/tls.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static const struct link_transport *sctp;
static char obstacle[CAUSE_SIZE];

static void load_sctp(void)
{
#define VALUE(name) name,
	static const struct link_services services = {LINK_SERVICES(VALUE)};
#undef VALUE
	char path[PATH_MAX];

	locate_module(SCTP_MODULE, path, sizeof path);

	void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	const struct link_module *module = handle ? dlsym(handle, "roi_link_module") : NULL;

	if (!module)
		snprintf(obstacle, sizeof obstacle, "%s", module_error(path));
	else if (strcmp(module->version, ROI_VERSION) != 0)
		snprintf(obstacle, sizeof obstacle, "its module is from roi %s", module->version);
	else
		sctp = module->start(&services);
}

static roi_status sctp_transport(const struct link_transport **transport)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, load_sctp);
	*transport = sctp;
	return sctp ? ROI_OK : fail(ROI_BAD_SETTING, "cannot load the sctp link: %s", obstacle);
}

/* Every other choice of link starts on TCP, so that ports behave alike. */
static roi_status choose_transport(const struct link_transport **transport)
{
	*transport = &mpa_transport;
	if (settings()->link != LINK_SCTP)
		return ROI_OK;
	return settings_want_tls() ? tls_start() : sctp_transport(transport);
}

roi_status link_port_open(const struct link_place *place, struct link_port **port)
{
	struct link_port *opened = malloc(sizeof *opened);

	if (!opened)
		return fail(ROI_NO_RESOURCES, "out of memory for a port");
	*opened = (struct link_port){.place = *place, .fd = -1};

	roi_status status = choose_transport(&opened->transport);

	if (status || (status = opened->transport->open(opened))) {
		free(opened);
		return status;
	}
	*port = opened;
	return ROI_OK;
}

void link_port_close(struct link_port *port)
{
	if (!port)
		return;
	if (port->transport->close)
		port->transport->close(port);
	fd_close(port->fd);
	free(port);
}

const union address *link_port_address(const struct link_port *port)
{
	return &port->place.local;
}

roi_status link_port_listen(struct link_port *port, int *fd)
{
	*fd = port->fd;
	return port->transport->listen(port);
}

struct link *link_port_accept(struct link_port *port)
{
	return port->transport->accept(port);
}

roi_status link_dial(const struct link_place *place, struct link_port *port, const union address *peer,
		     const struct link_offer *offer, uint64_t patience_ns, struct link **link)
{
	const struct link_transport *transport;
	roi_status status = choose_transport(&transport);

	if (!status)
		status = transport->dial(place, port, peer, offer, patience_ns, link);
	link_port_close(port);
	return status;
}

roi_status link_open_loop(struct link **link)
{
	return mpa_open_loop(link);
}
