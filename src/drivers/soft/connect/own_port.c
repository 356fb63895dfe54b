#include "drivers/soft/connect/own_port.h"

#include "drivers/soft/connect/port_block.h"

#include <roi/connection.h>
#include <stdlib.h>

enum { PORT_DIGITS = 4, HEX = 16 };

static const char same[] = "/same", other[] = "/other/";

void own_ports_start(void)
{
	port_names_start();
	port_blocks_start();
}

static struct port_registry registry_of(const struct own_port *port)
{
	return port_registry_open(port->place.zone, port->space, address_port(&port->place.local));
}

/* A listener that was bound as a sharer lets the others stay. */
static int claim(struct own_port *port, bool shares)
{
	struct port_registry registry = registry_of(port);

	port_registry_claim(&registry, &port->place, shares);
	port_block_mark(&registry, &port->mark);
	/* A block that was taken after the port has passed over it. */
	if (!port->block && !port->claim.count)
		port_blocks_yield(&registry);

	int error = port_registry_close(&registry, &port->claim);

	if (!error)
		port_block_leave(port, true);
	return error;
}

static roi_status bind_any(struct own_port *port)
{
	roi_status status = port_block_choose(port);
	int error = !status && port->place.share_port ? claim(port, true) : 0;

	return error ? port_fail_to_bind(port, error) : status;
}

static roi_status bind_given(struct own_port *port)
{
	roi_status status = port_check_address(port, address_port(&port->place.local));

	if (status)
		return status;

	int error = claim(port, port->place.share_port);

	return error ? port_fail_to_bind(port, error) : ROI_OK;
}

uint8_t own_port_space(uint32_t flags)
{
	if (flags & ROI_CONNECTION_IB_SPACE)
		return SPACE_IB;
	if (flags & ROI_CONNECTION_IPOIB_SPACE)
		return SPACE_IPOIB;
	return flags & ROI_CONNECTION_DATAGRAM ? SPACE_UDP : SPACE_TCP;
}

roi_status own_port_bind(const struct link_place *place, uint8_t space, struct own_port **port)
{
	struct own_port *made = malloc(sizeof *made);

	if (!made)
		return fail(ROI_NO_RESOURCES, "no memory for a port");
	*made = (struct own_port){.place = *place, .space = space};

	roi_status status = address_port(&place->local) ? bind_given(made) : bind_any(made);

	if (status)
		own_port_close(made);
	else
		*port = made;
	return status;
}

void own_port_close(struct own_port *port)
{
	if (!port)
		return;
	port_names_release(&port->claim);
	port_names_release(&port->mark);
	port_block_leave(port, false);
	free(port);
}

roi_status own_port_prepare_to_listen(struct own_port *port)
{
	int error = port->block || port->place.share_port ? claim(port, false) : 0;

	if (error)
		return fail_errno(error, "cannot listen on %s", address_text(&port->place.local).text);
	port->place.share_port = false;
	return ROI_OK;
}

/* Another number is spelled out, with a name for each of its digits and those before. */
roi_status own_port_publish(struct own_port *port, uint16_t tcp_port)
{
	struct port_registry registry = registry_of(port);
	union address hosts[2];

	for (unsigned i = 0, count = hosts_of(&port->place, hosts); i < count; i++) {
		struct name_key host = host_key(hosts[i]);

		if (tcp_port == registry.port)
			name_take(&registry, key_with(host.text, same, 0, 0).text);
		for (int n = 1; tcp_port != registry.port && n <= PORT_DIGITS; n++)
			name_take(&registry, key_with(host.text, other, n,
						      (unsigned)tcp_port >> 4 * (PORT_DIGITS - n))
						     .text);
	}

	int error = port_registry_close(&registry, &port->directions);

	return error ? fail_errno(error, "cannot listen on %s", address_text(&port->place.local).text)
		     : ROI_OK;
}

void own_port_withdraw(struct own_port *port)
{
	port_names_release(&port->directions);
}

/* Anyone can add a name, so a digit that has two readings has none. */
static uint16_t read_directions(const struct port_registry *registry, struct name_key host)
{
	unsigned number = 0;

	if (name_exists(registry, key_with(host.text, same, 0, 0).text))
		return registry->port;
	for (int n = 1; n <= PORT_DIGITS; n++) {
		unsigned start = number * HEX, readings = 0;

		for (unsigned guess = start; guess < start + HEX; guess++) {
			if (name_exists(registry, key_with(host.text, other, n, guess).text)) {
				number = guess;
				readings++;
			}
		}
		if (readings != 1)
			return 0;
	}
	return (uint16_t)number;
}

static bool has_listener(const struct port_registry *registry, struct name_key host)
{
	if (!name_exists(registry, host.text))
		return false;

	bool found = name_exists(registry, key_with(host.text, same, 0, 0).text);

	for (unsigned digit = 0; !found && digit < HEX; digit++)
		found = name_exists(registry, key_with(host.text, other, 1, digit).text);
	return found;
}

/* An address and its wildcard never both have a listener. If both seem to, either may be forged. */
uint16_t own_port_look_up(roi_zone zone, uint8_t space, const union address *address)
{
	struct port_registry registry = port_registry_open(zone, space, address_port(address));
	struct name_key exact = host_key(*address), wildcard = wildcard_key(address->any.sa_family);
	bool at_exact = !address_is_wildcard(address) && has_listener(&registry, exact);
	bool at_wildcard = has_listener(&registry, wildcard);
	uint16_t found =
		at_exact == at_wildcard ? 0 : read_directions(&registry, at_exact ? exact : wildcard);

	port_registry_drop(&registry);
	return found;
}
