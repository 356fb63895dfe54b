#include "fabric/endpoint.h"

#include "base/error.h"
#include "wire/fabric.h"

#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool read_port(const char *text, uint16_t *port)
{
	unsigned long value = strtoul(text, NULL, 10);

	*port = (uint16_t)value;
	return *text && !text[strspn(text, "0123456789")] && value <= UINT16_MAX;
}

static roi_status resolve_one(const char *item, size_t length, struct fabric_endpoints *endpoints)
{
	char text[NI_MAXHOST], host[NI_MAXHOST];
	const char *digits;
	uint16_t port = FABRIC_PORT;
	struct addrinfo *found;

	snprintf(text, sizeof text, "%.*s", (int)length, item);
	if (length >= sizeof text || !address_split(text, host, &digits) ||
	    (digits && !read_port(digits, &port)) || strchr(host, ' '))
		return fail(ROI_INVALID, "\"%.*s\" is not HOST:PORT", (int)length, item);
	if (endpoints->count == FABRIC_MAX_MANAGERS)
		return fail(ROI_INVALID, "managers may have at most %d addresses", FABRIC_MAX_MANAGERS);

	int error = address_look_up(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);

	if (error)
		return fail(ROI_NOT_FOUND, "cannot resolve \"%s\": %s", host, gai_strerror(error));
	for (struct addrinfo *at = found; at && endpoints->count < FABRIC_MAX_MANAGERS;
	     at = at->ai_next)
		if (address_from_sockaddr(&endpoints->addresses[endpoints->count], at->ai_addr))
			address_set_port(&endpoints->addresses[endpoints->count++], port);
	freeaddrinfo(found);
	return ROI_OK;
}

roi_status fabric_resolve(const char *list, struct fabric_endpoints *endpoints)
{
	endpoints->count = 0;
	for (const char *item = list;; item++) {
		item += strspn(item, " ");

		size_t length = strcspn(item, ","), used = length;

		while (used && item[used - 1] == ' ')
			used--;
		if (resolve_one(item, used, endpoints) == ROI_INVALID)
			return ROI_INVALID;
		item += length;
		if (!*item)
			return endpoints->count ? ROI_OK : ROI_NOT_FOUND;
	}
}
