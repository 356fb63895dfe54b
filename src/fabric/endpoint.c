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

static roi_status resolve_one(const char *item, struct fabric_endpoints *endpoints)
{
	char host[NI_MAXHOST];
	const char *digits;
	uint16_t port = FABRIC_PORT;
	struct addrinfo *found;

	if (strlen(item) >= NI_MAXHOST || !address_split(item, host, &digits) ||
	    (digits && !read_port(digits, &port)) || strchr(host, ' '))
		return fail(ROI_INVALID, "\"%s\" is not HOST:PORT", item);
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

const char *fabric_take_item(const char *list, char item[FABRIC_ITEM_SIZE])
{
	const char *start = list + strspn(list, " "), *end = start + strcspn(start, ","), *last = end;

	while (last > start && last[-1] == ' ')
		last--;
	snprintf(item, FABRIC_ITEM_SIZE, "%.*s", (int)(last - start), start);
	return *end ? end + 1 : NULL;
}

roi_status fabric_resolve(const char *list, struct fabric_endpoints *endpoints)
{
	char item[FABRIC_ITEM_SIZE];

	for (endpoints->count = 0; list;) {
		list = fabric_take_item(list, item);
		if (resolve_one(item, endpoints) == ROI_INVALID)
			return ROI_INVALID;
	}
	return endpoints->count ? ROI_OK : ROI_NOT_FOUND;
}
