/* IP addresses with ports. An IPv4 address is always held as AF_INET, never mapped. */
#pragma once

#include <netdb.h>
#include <netinet/in.h>
#include <roi/types.h>

/* All zeros is no address. */
union address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

/* Returned by value, to be used within one expression: address_text(&peer).text. */
struct address_text {
	char text[ROI_NAME_SIZE];
};

/* False if the family is not IP. */
bool address_from_sockaddr(union address *address, const struct sockaddr *from);
union address address_from_gid(const roi_gid *gid, uint16_t port);
roi_gid address_gid(const union address *address);
socklen_t address_length(const union address *address);
uint16_t address_port(const union address *address);
void address_set_port(union address *address, uint16_t port);
bool address_is_wildcard(const union address *address);
bool address_is_loopback(const union address *address);
bool address_is_multicast(const union address *address);
bool address_is_link_local(const union address *address);
bool address_same_host(const union address *a, const union address *b);
bool address_equal(const union address *a, const union address *b); /* in host and port */

/* "192.0.2.1:7471" or "[2001:db8::1]:7471"; with port 0, the address alone. */
struct address_text address_text(const union address *address);

/* Takes HOST, HOST:PORT, IPV6, [IPV6] or [IPV6]:PORT. `port` points into `text`, or is NULL. */
bool address_split(const char *text, char host[NI_MAXHOST], const char **port);

/* getaddrinfo(), but "localhost" is known even on a system with no /etc/hosts, as RFC 6761 asks. */
int address_look_up(const char *host, const char *service, const struct addrinfo *hints,
		    struct addrinfo **found);
