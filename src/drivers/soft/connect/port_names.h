/* The abstract Unix names by which a process holds a port. Each binder takes its names first and then
 * looks for its rivals', so of two that race, at least one sees the other. */
#pragma once

#include "link/link.h"

enum { KEY_SIZE = 80 };

/* Enough for two in each family, or for the digits of a TCP port in each. */
struct port_names {
	int fds[8];
	unsigned count;
};

/* One port's names, while they are taken and tested. */
struct port_registry {
	roi_zone zone;
	uint8_t space;
	uint16_t port;
	int prober;
	int error; /* the first; after it nothing more is done */
	struct port_names taken;
};

/* The part of a name that follows the port. */
struct name_key {
	char text[KEY_SIZE];
};

void port_names_start(void);
void port_names_release(struct port_names *names);

struct port_registry port_registry_open(roi_zone zone, uint8_t space, uint16_t port);
/* Puts what was taken in place of `names`, unless there was an error, which it returns. */
int port_registry_close(struct port_registry *registry, struct port_names *names);
/* For one that took nothing. */
void port_registry_drop(const struct port_registry *registry);

/* Whether registries of zone 0 share a prober. None may be open. */
void port_registry_keep_prober(bool keeps);

/* Takes the names of a port that is bound at `place`, and yields to those that are in its way. */
void port_registry_claim(struct port_registry *registry, const struct link_place *place, bool shares);
/* Whether anyone has claimed this port so. */
bool port_registry_is_given(struct port_registry registry, uint16_t number);

bool name_exists(const struct port_registry *registry, const char *key);
void name_take(struct port_registry *registry, const char *key);

/* `number` follows in so many hexadecimal digits, which may be none. */
struct name_key key_with(const char *start, const char *middle, int digits, unsigned number);
struct name_key host_key(union address address);
struct name_key wildcard_key(int family);

/* An IPv6 wildcard may stand for IPv4's too. */
unsigned hosts_of(const struct link_place *place, union address hosts[2]);
