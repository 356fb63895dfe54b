#include "drivers/soft/connect/port_names.h"

#include "base/fd.h"
#include "base/netns.h"

#include <errno.h>
#include <stdio.h>
#include <sys/un.h>

/* Names cannot be listed, so holders of one kind each take one of a few numbered marks. */
enum { MARKS = 8 };

static const char every_family[] = "ip", bound[] = "/bound/", shared[] = "/shared/";

static bool keeps_prober;
static int kept_prober; /* or -1 */

void port_names_start(void)
{
	keeps_prober = false;
	kept_prober = -1;
}

void port_registry_keep_prober(bool keeps)
{
	keeps_prober = keeps;
	if (keeps)
		return;
	fd_close(kept_prober);
	kept_prober = -1;
}

struct port_registry port_registry_open(roi_zone zone, uint8_t space, uint16_t port)
{
	int prober =
		!zone && kept_prober >= 0 ? kept_prober : netns_socket(zone, AF_UNIX, SOCK_DGRAM, 0);

	if (!zone && keeps_prober)
		kept_prober = prober;

	return (struct port_registry){zone, space, port, prober, .error = prober < 0 ? errno : 0};
}

void port_registry_drop(const struct port_registry *registry)
{
	if (registry->prober != kept_prober)
		fd_close(registry->prober);
}

void port_names_release(struct port_names *names)
{
	while (names->count)
		fd_close(names->fds[--names->count]);
}

int port_registry_close(struct port_registry *registry, struct port_names *names)
{
	port_registry_drop(registry);
	port_names_release(registry->error ? &registry->taken : names);
	if (!registry->error)
		*names = registry->taken;
	return registry->error;
}

static socklen_t spell(const struct port_registry *registry, const char *key, struct sockaddr_un *name)
{
	*name = (struct sockaddr_un){.sun_family = AF_UNIX};

	int length = snprintf(name->sun_path + 1, sizeof name->sun_path - 1, "roi-port/%02x/%u/%s",
			      registry->space, registry->port, key);

	return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

bool name_exists(const struct port_registry *registry, const char *key)
{
	struct sockaddr_un name;
	socklen_t length = spell(registry, key, &name);

	return !registry->error && connect(registry->prober, (struct sockaddr *)&name, length) == 0;
}

void name_take(struct port_registry *registry, const char *key)
{
	if (registry->error)
		return;

	struct sockaddr_un name;
	socklen_t length = spell(registry, key, &name);
	int fd = netns_socket(registry->zone, AF_UNIX, SOCK_DGRAM, 0);

	if (fd < 0 || bind(fd, (struct sockaddr *)&name, length) != 0) {
		registry->error = errno;
		fd_close(fd);
		return;
	}
	/* Nothing is ever read, so nothing may be queued. */
	shutdown(fd, SHUT_RD);
	registry->taken.fds[registry->taken.count++] = fd;
}

static void yield_to(struct port_registry *registry, const char *key)
{
	if (name_exists(registry, key))
		registry->error = EADDRINUSE;
}

struct name_key key_with(const char *start, const char *middle, int digits, unsigned number)
{
	struct name_key key;

	snprintf(key.text, sizeof key.text, "%.60s%.10s%.*x", start, middle, digits, number);
	return key;
}

/* If all are taken, those speak for this holder too. */
static void take_mark(struct port_registry *registry, const char *key, const char *kind)
{
	for (unsigned mark = 0; mark < MARKS && !registry->error; mark++) {
		name_take(registry, key_with(key, kind, 1, mark).text);
		if (registry->error != EADDRINUSE)
			return;
		registry->error = 0;
	}
}

static void yield_to_marks(struct port_registry *registry, const char *key, const char *kind)
{
	for (unsigned mark = 0; mark < MARKS; mark++)
		yield_to(registry, key_with(key, kind, 1, mark).text);
}

static const char *family_key(int family)
{
	return family == AF_INET ? "ipv4" : "ipv6";
}

struct name_key host_key(union address address)
{
	bool has_scope = address_is_link_local(&address);

	address_set_port(&address, 0);
	return key_with(address_text(&address).text, has_scope ? "%" : "", 0,
			has_scope ? address.v6.sin6_scope_id : 0);
}

struct name_key wildcard_key(int family)
{
	return host_key((union address){.any.sa_family = (sa_family_t)family});
}

unsigned hosts_of(const struct link_place *place, union address hosts[2])
{
	bool is_dual = place->local.any.sa_family == AF_INET6 && address_is_wildcard(&place->local) &&
		       !place->v6_only;

	hosts[0] = place->local;
	hosts[1] = (union address){.any.sa_family = AF_INET};
	return 1 + is_dual;
}

static void claim_host(struct port_registry *registry, const union address *host, bool shares)
{
	const char *family = family_key(host->any.sa_family);
	struct name_key key = host_key(*host);

	if (shares) {
		take_mark(registry, key.text, shared);
		take_mark(registry, every_family, shared);
		yield_to(registry, key.text);
	} else {
		name_take(registry, key.text);
	}
	if (address_is_wildcard(host))
		yield_to_marks(registry, family, bound);
	if (!shares)
		take_mark(registry, family, bound);
	if (!address_is_wildcard(host))
		yield_to(registry, wildcard_key(host->any.sa_family).text);
}

static void yield_to_sharers(struct port_registry *registry, const union address *host)
{
	if (address_is_wildcard(host)) {
		yield_to_marks(registry, every_family, shared);
		return;
	}
	yield_to_marks(registry, host_key(*host).text, shared);
	yield_to_marks(registry, wildcard_key(host->any.sa_family).text, shared);
}

void port_registry_claim(struct port_registry *registry, const struct link_place *place, bool shares)
{
	union address hosts[2];

	for (unsigned i = 0, count = hosts_of(place, hosts); i < count; i++) {
		claim_host(registry, &hosts[i], shares);
		if (!place->share_port)
			yield_to_sharers(registry, &hosts[i]);
	}
}

bool port_registry_is_given(struct port_registry registry, uint16_t number)
{
	registry.port = number;
	/* First, since a sharer that starts to listen trades this mark for the others. */
	yield_to_marks(&registry, every_family, shared);
	yield_to_marks(&registry, family_key(AF_INET), bound);
	yield_to_marks(&registry, family_key(AF_INET6), bound);
	return registry.error;
}
