/* Ports and dialling, over the transport that the settings choose. */
#include "link/link.h"

#include "base/fd.h"
#include "link/module.h"
#include "stream/tls.h"

#include <stdlib.h>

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
