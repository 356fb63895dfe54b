/* Connecting by host and port.
 *
 * roi_listen(), roi_next_request(), roi_accept() and roi_connect() may wait. The roi_connection_ calls
 * do not, and their results come as events. An attempt ends in one ROI_CONNECTED_EVENT or one
 * ROI_CONNECT_FAILED_EVENT, and a connection in one ROI_DISCONNECTED_EVENT at each end.
 *
 * An attempt fails with ROI_REFUSED, ROI_REJECTED, ROI_UNREACHABLE, ROI_TIMEOUT, ROI_DENIED,
 * ROI_PROTOCOL_ERROR or ROI_CONNECTION_LOST. An address that is neither IPv4 nor IPv6 is ROI_INVALID.
 */
#ifndef ROI_CONNECTION_H
#define ROI_CONNECTION_H

#include <roi/status.h>
#include <sys/socket.h>

ROI_BEGIN_DECLS

/* The most that any device sends; see `max_private_data`. A standard iWARP peer may send 512. */
#define ROI_MAX_PRIVATE_DATA 508

enum roi_connection_flags {
	ROI_CONNECTION_V6_ONLY = 1 << 0, /* an IPv6 wildcard takes no IPv4 peer */
	/* The program moves the queue pair through its states, with ROI_QP_NUMBER_CONNECTED as the
	 * peer's number. As on InfiniBand, a roi peer's disconnect or loss then flushes nothing. */
	ROI_CONNECTION_MANUAL = 1 << 1,
	/* A look-up of a datagram service: accepting answers with the number and Q_Key of `qp`, and
	 * ends the exchange with ROI_CONNECTED_EVENT at the asking end alone. */
	ROI_CONNECTION_DATAGRAM = 1 << 2,
	ROI_CONNECTION_SHARE_PORT = 1 << 3, /* others that do not listen may bind the same port */
	/* Its ports are those of RDMA_PS_IB or RDMA_PS_IPOIB. Without either they are those of
	 * RDMA_PS_TCP, or for a look-up of RDMA_PS_UDP. */
	ROI_CONNECTION_IB_SPACE = 1 << 4,
	ROI_CONNECTION_IPOIB_SPACE = 1 << 5,
	/* It serves all the devices of its driver: their addresses, and their queue pairs. Without
	 * this, a wildcard stands for the addresses of its own device. */
	ROI_CONNECTION_ANY_DEVICE = 1 << 6,
	/* After its ROI_CONNECTED_EVENT the dialling end calls roi_connection_accept() too, with no
	 * parameter set. A roi peer's event waits for that, or for its first request. */
	ROI_CONNECTION_CONFIRM = 1 << 7,
};

typedef struct roi_connection_attr {
	size_t size;
	uint32_t flags; /* enum roi_connection_flags; requests inherit the listener's */
	roi_zone zone;
	void *context;
} roi_connection_attr;

/* What InfiniBand's request and reply tell the peer's program. roi only passes them on. */
enum roi_connect_hints {
	ROI_HINT_NO_FLOW_CONTROL = 1 << 0,
	ROI_HINT_SRQ = 1 << 1,
};

typedef struct roi_connect_params {
	size_t size;
	roi_qp *qp; /* or NULL, to exchange private data alone */
	const void *private_data;
	uint32_t private_data_length;
	/* Without ROI_CONNECTION_MANUAL, 0 asks for the most that both ends allow. */
	uint8_t read_depth, peer_read_depth;
	/* With ROI_CONNECTION_MANUAL, the peer's `rnr_retry`. Otherwise its Sends wait without limit.
	 */
	uint8_t peer_rnr_retry;
	uint8_t traffic_class;
	uint32_t timeout_ms; /* 0 takes the connect-timeout setting */
	/* With no `qp`: a datagram look-up's answer, or the number for a manual connection to name. */
	uint32_t qp_number, qkey;
	uint8_t retry_count; /* dialling with ROI_CONNECTION_MANUAL: for the peer's queue pair too */
	uint8_t hints;	     /* with ROI_CONNECTION_MANUAL: enum roi_connect_hints */
	uint8_t reserved[2];
} roi_connect_params;

typedef struct roi_connection_info {
	size_t size;
	struct sockaddr_storage local, peer;
	roi_zone zone;
	bool peer_is_roi; /* and uses roi's extensions */
	/* This end's, as agreed so far: in a request, the most that the peer's offer allows. */
	uint8_t read_depth, peer_read_depth;
	uint32_t peer_qp_number, peer_qkey; /* a look-up's answer; or a manual peer's number, or 0 */
	uint32_t private_data_length;	    /* from the peer's request, acceptance or rejection */
	uint8_t private_data[512];
	char peer_identity[256]; /* the name that its certificate proved; empty without TLS */
	char cause[256];	 /* why it failed or ended */
	/* What a roi peer with ROI_CONNECTION_MANUAL asks this end to use. From any other, 7, 7 and 0.
	 */
	uint8_t retry_count, rnr_retry, traffic_class;
	uint8_t hints; /* such a peer's, or 0 */
} roi_connection_info;

/* Creates a connection, binds it and listens. `host` is an address, a name for the first of its
 * addresses that is local, or NULL for every address. `attr` may be NULL. ROI_NOT_FOUND for an unknown
 * name, and otherwise as roi_connection_bind(). */
ROI_API roi_status roi_listen(roi_device *device, const char *host, uint16_t port,
			      const roi_connection_attr *attr, roi_connection **listener);

/* Takes the listener's next request, in place of its ROI_CONNECT_REQUEST_EVENT, for a client with no
 * handler. Accept or reject the request, and destroy it in the end. ROI_TIMEOUT if none comes.
 * ROI_BAD_STATE if it does not listen, or the client has a handler. */
ROI_API roi_status roi_next_request(roi_connection *listener, int timeout_ms, roi_connection **request);

/* Accepts a request, waits until the connection is made, and returns the outcome in place of its event.
 * It also refuses as roi_connection_accept() does. Destroy the request in the end, whatever the
 * outcome. */
ROI_API roi_status roi_accept(roi_connection *request, const roi_connect_params *params);

/* Creates a connection, dials, and returns the outcome in place of its event. If the queue pair is in
 * ROI_QP_RESET, each address of `host` is tried, and a failure leaves it in that state. Otherwise only
 * the first is. Names are looked up in zone 0, outside the timeout. `attr` may be NULL. A failure
 * leaves no connection, so use roi_connection_dial() to read the private data of a rejection.
 * ROI_NOT_FOUND for an unknown name. It also refuses as roi_connection_dial() does. */
ROI_API roi_status roi_connect(roi_device *device, const char *host, uint16_t port,
			       const roi_connection_attr *attr, const roi_connect_params *params,
			       roi_connection **connection);

/* `attr` may be NULL. ROI_NOT_FOUND if the zone is not open. */
ROI_API roi_status roi_connection_create(roi_device *device, const roi_connection_attr *attr,
					 roi_connection **connection);

/* Ends the connection if need be. A request that was not answered is rejected, and so are a
 * listener's requests that were not yet delivered. */
ROI_API roi_status roi_connection_destroy(roi_connection *connection);

/* Reserves a local address. With port 0, a query tells which port was chosen. ROI_ADDRESS_IN_USE,
 * ROI_ADDRESS_NOT_LOCAL, or ROI_DENIED for a port that needs privilege. ROI_BAD_STATE if it has an
 * address already. */
ROI_API roi_status roi_connection_bind(roi_connection *connection, const struct sockaddr *address);

/* On a bound connection. At most `backlog` requests wait for an answer, and more callers wait for room;
 * 0 takes the default. ROI_BAD_STATE if it is not bound, and ROI_ADDRESS_IN_USE if another that shares
 * the port listens. */
ROI_API roi_status roi_connection_listen(roi_connection *connection, uint32_t backlog);

/* Without ROI_CONNECTION_MANUAL the queue pair must be in ROI_QP_RESET or ROI_QP_INIT. It goes to
 * ROI_QP_RTS during this call or roi_connection_accept(); what is posted waits for the connection, and
 * is flushed if that fails or ends. ROI_BAD_STATE if the connection has been used, or the queue pair is
 * in another state or has had a connection since its reset. ROI_INVALID for a ROI_QP_UD, ROI_LIMIT for
 * too much private data or read depth, and ROI_DENIED if its P_Key entry is empty. ROI_UNREACHABLE if
 * the device has no address to call from. */
ROI_API roi_status roi_connection_dial(roi_connection *connection, const struct sockaddr *address,
				       const roi_connect_params *params);

/* These two give ROI_BAD_STATE for anything but an unanswered request, ROI_CONNECTION_LOST if the
 * caller has gone, and ROI_LIMIT for too much private data. Accepting also refuses a queue pair as
 * dialling does. */
ROI_API roi_status roi_connection_accept(roi_connection *request, const roi_connect_params *params);
ROI_API roi_status roi_connection_reject(roi_connection *request, const void *private_data,
					 uint32_t length);

/* Moves the queue pair to ROI_QP_ERROR and tells the peer. It succeeds if the connection has ended
 * already. ROI_BAD_STATE if there never was one. */
ROI_API roi_status roi_connection_disconnect(roi_connection *connection);

ROI_API roi_status roi_connection_query(roi_connection *connection, roi_connection_info *info);

/* Sets what later events carry as `context`. */
ROI_API roi_status roi_connection_set_context(roi_connection *connection, void *context);

ROI_END_DECLS

#endif
