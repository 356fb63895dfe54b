/* What the files that implement connection.h share. The control lock guards it all but `state` and
 * `cause`, which a queue pair's data path can reach. */
#pragma once

#include "drivers/soft/connect/acceptor.h"
#include "drivers/soft/connect/connection.h"

enum connection_state {
	CONNECTION_IDLE,
	CONNECTION_LISTENING,
	CONNECTION_REQUESTED, /* by a peer, and not yet answered */
	CONNECTION_STARTING,
	CONNECTION_CONNECTED,
	CONNECTION_ENDED,
};

struct connection {
	struct actor actor; /* it watches `link` */
	roi_connection *handle;
	roi_connection_attr attr;
	const struct nic *nic; /* with ROI_CONNECTION_ANY_DEVICE, NULL until it takes a queue pair */
	roi_connection_info info;
	struct link_port *port;	   /* bound, and not yet in use */
	struct own_port *own_port; /* in its place where own_port.h applies, and kept to the end */
	bool port_was_given, dialled;
	uint16_t pkey; /* as it was offered */

	struct acceptor *acceptor;
	struct entrance *entrance;
	struct list requests; /* unanswered */
	uint32_t request_count, backlog;

	/* Of an unanswered request. One that has ended still costs memory, and so keeps its place. */
	struct connection *listener;
	struct list in_listener;
	struct handshake *handshake;
	struct port_search *search;
	struct qp *qp;
	struct link *link; /* of a connection with no queue pair */

	/* See deferral.h. */
	struct list in_deferrals;
	struct dial *deferred;
	uint64_t deferred_until;

	struct lock lock;
	_Atomic enum connection_state state;
	atomic_bool awaits_peer; /* it has accepted, and has its link */
};

struct connection *connection_allocate(const roi_connection_attr *attr);
void connection_set_state(struct connection *connection, enum connection_state to);

/* Copies what a link knows of the peer into `info`. `skip` bytes of its private data are our own. */
void connection_note_peer(struct connection *connection, const struct link *link, size_t skip);

/* Fills in an offer, after `skip` bytes of private data of our own. */
roi_status connection_make_offer(const struct connection *connection, const roi_connect_params *params,
				 size_t skip, struct link_offer *offer);

/* Adds the queue pair's partition key to an offer. */
roi_status connection_offer_pkey(struct connection *connection, const struct qp *qp,
				 struct link_offer *offer);

/* Ties the queue pair of `params` to the connection, if there is one that can carry it. */
roi_status connection_take_qp(struct connection *connection, const roi_connect_params *params,
			      struct link_offer *offer);

/* Dials what was prepared, under the key that the queue pair has by now. It fails by an event. */
void connection_launch(struct connection *connection, struct dial *dial);

/* Dials one port of the link. It fails by an event. */
void connection_call(struct connection *connection, const struct dial *dial);

/* Logs why the peer was not reached, and fails. */
void connection_give_up(struct connection *connection, const union address *peer, roi_status status,
			const char *cause);

/* The dialling end has had the answer, and its program has accepted that. */
roi_status connection_confirm(struct connection *connection);

/* Ends an attempt, and raises its event. */
void connection_fail(struct connection *connection, roi_status status, const char *cause);

/* For a dialled or accepted link. */
extern const struct handshake_ops connection_handshake_ops;

/* Stops listening, or leaves the listener. */
void listener_leave(struct connection *connection);

/* An address as programs give it, and as it is used: they differ by the port-offset setting. */
roi_status connection_address_in(union address *address, const struct sockaddr *given);
void connection_address_out(struct sockaddr_storage *given, const union address *address, bool shifted);
