/* SCTP packets in UDP (RFC 6951), on sockets of our own.
 *
 * usrsctp sees one address. Ports are rewritten on the way, so that to it a local port names one of our
 * sockets and a remote port names a route. It thus holds no pointer of ours, and sockets on different
 * addresses or in different zones can have one number. */
#pragma once

#include "link/sctp/backend.h"

enum { SCTP_COMMON_HEADER = 12, CHUNK_HEADER = 4 };
enum { CHUNK_DATA = 0, CHUNK_INIT = 1, CHUNK_HEARTBEAT = 4, CHUNK_HEARTBEAT_ACK = 5 };

/* A UDP socket. It lasts while it has a holder or a route in use. */
struct tunnel {
	struct actor actor;
	struct list node;
	int fd;
	struct link_place place;
	uint16_t alias;
	bool dials;
	uint32_t receive_buffer;
	uint32_t references, routes_in_use;
	void *listener;

	/* Since the thread last looked. */
	bool polled;
	uint64_t time_polled;
};

/* The way to one SCTP port of one peer. */
struct route {
	struct tunnel *tunnel;
	struct route *next_in_bucket;
	struct list idle; /* while it has no user */
	uint16_t alias, peer_port;
	uint32_t own_tag, peer_tag;
	union address local, remote; /* of UDP */
	void *user;
	int error; /* the peer's host has said that it is gone */
	uint64_t unanswered_since;

	/* With failover. The first is the one that the association came up on. */
	union address paths[1 + MAX_PATHS];
	uint8_t path_count, path;
};

/* Sets the port's number in `place`. */
roi_status tunnel_open(struct link_place *place, bool dials, struct tunnel **tunnel);
void tunnel_release(struct tunnel *tunnel);
/* The thread leaves the socket to those who poll it, until they stop or fall behind. */
void tunnel_poll(struct tunnel *tunnel);
void tunnel_stop_polling(struct tunnel *tunnel);
void tunnels_forget_parent(void);

/* NULL if out of memory. A route without a user may be dropped for a newer one. */
struct route *route_create(struct tunnel *tunnel, const union address *local,
			   const union address *remote, uint16_t peer_port);
struct route *route_by_alias(uint16_t alias);
void route_use(struct route *route, void *user);
void route_destroy(struct route *route);
void route_add_paths(struct route *route, const struct paths *peer);

/* Sends one of usrsctp's packets, which it changes. */
void tunnel_output(uint8_t *packet, size_t length);

/* What the tunnel calls, with a packet for usrsctp, or with none after it has set `error`. */
void user_input(struct route *route, const uint8_t *packet, size_t length);
