#include "base/address.h"

#include "base/stack.h"
#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

enum { MAPPED_PREFIX = 12 };

static const uint8_t mapped_prefix[MAPPED_PREFIX] = {[10] = 0xff, [11] = 0xff};

union address address_from_gid(const roi_gid *gid, uint16_t port)
{
	union address address;

	memset(&address, 0, sizeof address);
	if (memcmp(gid->raw, mapped_prefix, MAPPED_PREFIX) == 0) {
		address.v4.sin_family = AF_INET;
		memcpy(&address.v4.sin_addr, gid->raw + MAPPED_PREFIX, sizeof address.v4.sin_addr);
	} else {
		address.v6.sin6_family = AF_INET6;
		memcpy(&address.v6.sin6_addr, gid->raw, sizeof gid->raw);
	}
	address_set_port(&address, port);
	return address;
}

roi_gid address_gid(const union address *address)
{
	roi_gid gid = {{0}};

	if (address->any.sa_family == AF_INET) {
		memcpy(gid.raw, mapped_prefix, MAPPED_PREFIX);
		memcpy(gid.raw + MAPPED_PREFIX, &address->v4.sin_addr, sizeof address->v4.sin_addr);
	} else if (address->any.sa_family == AF_INET6) {
		memcpy(gid.raw, &address->v6.sin6_addr, sizeof gid.raw);
	}
	return gid;
}

bool address_from_sockaddr(union address *address, const struct sockaddr *from)
{
	union address copy;

	if (from->sa_family != AF_INET && from->sa_family != AF_INET6)
		return false;
	memcpy(&copy, from, from->sa_family == AF_INET ? sizeof copy.v4 : sizeof copy.v6);

	roi_gid gid = address_gid(&copy);

	*address = address_from_gid(&gid, address_port(&copy));
	if (address->any.sa_family == AF_INET6)
		address->v6.sin6_scope_id = copy.v6.sin6_scope_id;
	return true;
}

socklen_t address_length(const union address *address)
{
	return address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
}

uint16_t address_port(const union address *address)
{
	return ntohs(address->any.sa_family == AF_INET ? address->v4.sin_port : address->v6.sin6_port);
}

void address_set_port(union address *address, uint16_t port)
{
	if (address->any.sa_family == AF_INET)
		address->v4.sin_port = htons(port);
	else
		address->v6.sin6_port = htons(port);
}

bool address_is_wildcard(const union address *address)
{
	if (address->any.sa_family == AF_INET)
		return address->v4.sin_addr.s_addr == htonl(INADDR_ANY);
	return IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}

bool address_is_multicast(const union address *address)
{
	if (address->any.sa_family == AF_INET)
		return IN_MULTICAST(ntohl(address->v4.sin_addr.s_addr));
	return IN6_IS_ADDR_MULTICAST(&address->v6.sin6_addr);
}

bool address_is_loopback(const union address *address)
{
	if (address->any.sa_family == AF_INET)
		return ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
	return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

bool address_is_link_local(const union address *address)
{
	return address->any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr);
}

bool address_same_host(const union address *a, const union address *b)
{
	roi_gid first = address_gid(a), second = address_gid(b);

	return memcmp(&first, &second, sizeof first) == 0;
}

bool address_equal(const union address *a, const union address *b)
{
	return address_port(a) == address_port(b) && address_same_host(a, b);
}

struct writing {
	const union address *address;
	struct address_text result;
};

static void write_address(void *argument)
{
	struct writing *job = argument;
	const union address *address = job->address;
	char host[INET6_ADDRSTRLEN];
	bool v4 = address->any.sa_family == AF_INET;
	const void *bytes = v4 ? (const void *)&address->v4.sin_addr : &address->v6.sin6_addr;
	unsigned port = address_port(address);

	if (!inet_ntop(address->any.sa_family, bytes, host, sizeof host))
		return;
	if (!port)
		snprintf(job->result.text, sizeof job->result.text, "%s", host);
	else
		snprintf(job->result.text, sizeof job->result.text, v4 ? "%s:%u" : "[%s]:%u", host,
			 port);
}

struct address_text address_text(const union address *address)
{
	struct writing job = {address, {"(none)"}};

	stack_call_deep(write_address, &job);
	return job.result;
}

/* The C library would take a port given alone, 7470, for the address 0.0.29.46. */
static bool is_short_number(const char *host)
{
	struct in_addr address;

	return inet_aton(host, &address) && inet_pton(AF_INET, host, &address) != 1;
}

bool address_split(const char *text, char host[NI_MAXHOST], const char **port)
{
	bool bracketed = *text == '[', is_bare_ipv6 = strchr(text, ':') != strrchr(text, ':');
	const char *start = text + bracketed;
	size_t length = strcspn(start, bracketed ? "]" : is_bare_ipv6 ? "" : ":");
	const char *rest = start + length;

	if (!length || length >= NI_MAXHOST || (bracketed && *rest++ != ']') || (*rest && *rest != ':'))
		return false;
	snprintf(host, NI_MAXHOST, "%.*s", (int)length, start);
	*port = *rest ? rest + 1 : NULL;
	return !is_short_number(host);
}

int address_look_up(const char *host, const char *service, const struct addrinfo *hints,
		    struct addrinfo **found)
{
	int error = getaddrinfo(host, service, hints, found);

	return error && host && !strcmp(host, "localhost")
		       ? getaddrinfo("127.0.0.1", service, hints, found)
		       : error;
}
