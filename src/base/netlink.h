/* The kernel's interfaces, addresses and routes. Calls that return an int give 0 or an errno. */
#pragma once

#include "base/address.h"

#include <net/if.h>

struct net_interface {
	uint32_t index;
	uint32_t mtu;
	bool running;
	uint8_t mac[6];
	char name[IF_NAMESIZE];
};

struct net_address {
	union address address; /* with its scope, if it is link-local */
	uint32_t interface_index;
	/* An interface may have one IPv4 address several times, with these to tell them apart. */
	in_addr_t far_end;
	uint8_t prefix_length;
};

/* IPv4 addresses come first. Those that cannot be bound yet are left out. */
struct network {
	struct net_interface *interfaces;
	struct net_address *addresses;
	size_t interface_count, address_count;
	bool is_doubtful; /* changes interrupted every dump, so there is a slight chance of a gap */
};

/* An address that the route lacks is all zeros. */
struct net_route {
	union address source, gateway;
	uint32_t interface_index;
	uint32_t mtu;	   /* 0: the interface's */
	bool has_next_hop; /* not to this host, nor to a group */
};

enum neighbour_state { NEIGHBOUR_UNKNOWN, NEIGHBOUR_SOUGHT, NEIGHBOUR_KNOWN };

int network_read(roi_zone zone, struct network *network);
int network_copy(struct network *copy, const struct network *network);
void network_free(struct network *network);

/* Has the kernel carry out a message (base/netlink_message.h) in this namespace. */
struct nlmsghdr;
int network_change(struct nlmsghdr *request);

/* NULL if there is none. */
const struct net_interface *network_interface(const struct network *network, uint32_t index);

/* Whether `address` is IPv4, and in the entry's subnet. */
bool net_address_covers(const struct net_address *entry, const union address *address);

/* Whether a list with commas between names the interface. An empty list names them all. */
bool interface_is_listed(const struct net_interface *interface, const char *list);

/* The route to `destination`: the best one, or that through an interface unless its index is 0. */
int route_find(roi_zone zone, const union address *destination, uint32_t interface_index,
	       struct net_route *route);

/* The route that packets from `source` take. */
int route_find_from(roi_zone zone, const union address *source, const union address *destination,
		    struct net_route *route);

/* How far ARP or neighbour discovery has got. Known, where the kernel will not say, as before
 * Linux 5.0. */
enum neighbour_state neighbour_find(roi_zone zone, const union address *address,
				    uint32_t interface_index);

/* The default route with the lowest metric, or ENETUNREACH. */
int route_find_default(int family, struct net_route *route);

/* An owned descriptor that is readable once interfaces or addresses have changed, or -1 with errno. */
int network_watch(void);

/* Applies some of the changes that wait. After a failure changes have been lost: clear the rest, and
 * read it all again. */
int network_follow(int fd, struct network *network);
void network_watch_clear(int fd);
