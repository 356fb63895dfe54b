#include "cli/common/values.h"

#include "base/address.h"
#include "cli/common/command.h"
#include "cli/common/output.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Gives what follows the digits, or NULL if there are none. */
static const char *read_digits(const char *text, unsigned long long *value)
{
	char *end;

	*value = strtoull(text, &end, 10);
	return *text >= '0' && *text <= '9' ? end : NULL;
}

bool read_number(const char *label, const char *text, uint32_t min, uint32_t max, uint32_t *number)
{
	unsigned long long value;
	const char *rest = read_digits(text, &value);

	*number = (uint32_t)value;
	if (rest && !*rest && value >= min && value <= max)
		return true;
	complain(EXIT_USAGE, "%s must be a whole number from %u to %u, not \"%s\"", label, min, max,
		 text);
	return false;
}

/* 0 for a suffix that is no unit. */
static uint32_t bytes_in(const char *suffix)
{
	static const struct {
		const char *name;
		uint32_t bytes;
	} units[] = {{"", 1},	       {"B", 1},       {"K", 1 << 10},	{"KB", 1 << 10},
		     {"KiB", 1 << 10}, {"M", 1 << 20}, {"MB", 1 << 20}, {"MiB", 1 << 20}};

	for (size_t i = 0; i < COUNT_OF(units); i++)
		if (!strcasecmp(suffix, units[i].name))
			return units[i].bytes;
	return 0;
}

bool read_size(const char *label, const char *text, uint32_t max, uint32_t *size)
{
	unsigned long long value;
	const char *suffix = read_digits(text, &value);
	uint32_t unit = suffix ? bytes_in(suffix) : 0;

	*size = (uint32_t)value * unit;
	if (unit && value && value <= max / unit)
		return true;
	complain(EXIT_USAGE, "%s must be from 1 byte to %uM, as in 512, 64K or 1M, not \"%s\"", label,
		 max >> 20, text);
	return false;
}

bool read_host_port(const char *text, const char *port_option, uint16_t least_port,
		    struct host_port *result)
{
	char label[NI_MAXHOST + sizeof("the port of ")] = "--port";
	const char *port = NULL;
	uint32_t number = result->port;

	if (text && !address_split(text, result->host, &port))
		return !complain(EXIT_USAGE, "\"%s\" is not HOST:PORT, [IPV6]:PORT or HOST", text);
	if (port && port_option)
		return !complain(EXIT_USAGE, "%s has a port already, so leave out --port", text);
	if (port)
		snprintf(label, sizeof(label), "the port of %s", result->host);
	else
		port = port_option;
	if (port && !read_number(label, port, least_port, UINT16_MAX, &number))
		return false;
	result->port = (uint16_t)number;
	return true;
}
