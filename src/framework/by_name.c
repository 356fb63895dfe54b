/* Listening and connecting by host name, and accepting, each in one call. */
#include "base/address.h"
#include "base/clock.h"
#include "base/settings.h"
#include "framework/core/sized.h"
#include "framework/objects/handles.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>

static roi_status resolve(const char *host, uint16_t port, struct addrinfo **addresses)
{
	struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
	char service[sizeof("65535")];

	snprintf(service, sizeof(service), "%u", port);
	int error = address_look_up(host, service, &hints, addresses);
	if (error == EAI_SYSTEM)
		return fail_errno(errno, "cannot look up \"%.128s\"", host);
	if (error)
		return fail(ROI_NOT_FOUND, "cannot look up \"%.128s\": %s", host, gai_strerror(error));
	return ROI_OK;
}

/* Destroys a connection that has failed, and keeps the message that says why. */
static roi_status discard(roi_connection *connection, roi_status status)
{
	char cause[2 * CAUSE_SIZE];

	snprintf(cause, sizeof(cause), "%s", error_message());
	roi_connection_destroy(connection);
	return fail(status, "%s", cause);
}

static roi_status listen_at(roi_device *device, const struct sockaddr *address,
			    const roi_connection_attr *attr, roi_connection **listener)
{
	roi_connection *made;

	TRY(roi_connection_create(device, attr, &made));

	roi_status status = roi_connection_bind(made, address);
	if (status || (status = roi_connection_listen(made, 0)))
		return discard(made, status);
	*listener = made;
	return ROI_OK;
}

/* The host lacks this address or its family, so another may do. */
static bool is_not_here(roi_status status)
{
	return status == ROI_ADDRESS_NOT_LOCAL || status == ROI_NOT_SUPPORTED;
}

roi_status roi_listen(roi_device *device, const char *host, uint16_t port,
		      const roi_connection_attr *attr, roi_connection **listener)
{
	roi_status status = ROI_ADDRESS_NOT_LOCAL;
	struct addrinfo *addresses;

	CHECK_GIVEN(listener);
	TRY(resolve(host ? host : "::", port, &addresses));
	for (const struct addrinfo *next = addresses; next && is_not_here(status); next = next->ai_next)
		status = listen_at(device, next->ai_addr, attr, listener);
	freeaddrinfo(addresses);
	return !host && is_not_here(status) ? roi_listen(device, "0.0.0.0", port, attr, listener)
					    : status;
}

roi_status roi_next_request(roi_connection *listener, int timeout_ms, roi_connection **request)
{
	TRY(object_check(listener, KIND_CONNECTION));
	CHECK_GIVEN(request);
	if (!listener->listens)
		return fail(ROI_BAD_STATE, "the connection does not listen");
	if (listener->events.queue->handler)
		return fail(ROI_BAD_STATE, "the client has a handler, which takes its requests");
	*request = (roi_connection *)event_await_request(&listener->events, deadline_after(timeout_ms));
	return *request ? ROI_OK : fail(ROI_TIMEOUT, "no connection request came in time");
}

/* The driver keeps the deadline: every attempt ends in an event. Another thread may disconnect it. */
static roi_status await_outcome(roi_connection *connection)
{
	roi_connection_info info = {.size = sizeof(info)};
	roi_event event;

	event_await_outcome(&connection->events, &event);
	if (event.code == ROI_CONNECTED_EVENT)
		return ROI_OK;
	if (!event.status)
		event.status = ROI_CONNECTION_LOST;
	roi_connection_query(connection, &info);
	return fail(event.status, "%s", *info.cause ? info.cause : roi_status_text(event.status));
}

roi_status roi_accept(roi_connection *request, const roi_connect_params *params)
{
	TRY(object_check(request, KIND_CONNECTION));
	if (request->listens)
		return fail(ROI_BAD_STATE, "this is a listener: roi_next_request() gives its requests");
	event_source_mute(&request->events);

	roi_status status = roi_connection_accept(request, params);
	if (!status && !request->is_look_up)
		status = await_outcome(request);
	event_source_unmute(&request->events);
	return status;
}

static roi_status connect_to(roi_device *device, const struct sockaddr *address,
			     const roi_connection_attr *attr, bool tentative,
			     const roi_connect_params *params, roi_connection **connection)
{
	roi_connection *made;

	TRY(connection_make(device, attr, tentative ? ROI_DRIVER_TENTATIVE : 0, &made));
	event_source_mute(&made->events);

	roi_status status = roi_connection_dial(made, address, params);
	if (status || (status = await_outcome(made)))
		return discard(made, status);
	*connection = made;
	event_source_unmute(&made->events);
	return ROI_OK;
}

/* With nothing posted, a failed attempt flushes nothing and can be repeated. */
static bool is_in_reset(roi_qp *qp)
{
	roi_qp_params params = {.size = sizeof(params)};

	return roi_qp_query(qp, NULL, &params) == ROI_OK && params.state == ROI_QP_RESET;
}

/* An equal share of the time that is left, so that a silent address does not use it all. */
static uint32_t share_of_time(uint64_t deadline, const struct addrinfo *addresses)
{
	uint64_t now = clock_now(), count = 1;

	while ((addresses = addresses->ai_next))
		count++;
	return now < deadline ? (uint32_t)MAX((deadline - now) / MILLISECOND / count, 1) : 1;
}

static roi_status connect_to_any(roi_device *device, const struct addrinfo *next,
				 const roi_connection_attr *attr, roi_connect_params params,
				 roi_connection **connection)
{
	uint32_t timeout_ms = params.timeout_ms ? params.timeout_ms : settings()->connect_timeout_ms;
	uint64_t deadline = clock_now() + timeout_ms * MILLISECOND;

	if (params.qp && !is_in_reset(params.qp))
		return connect_to(device, next->ai_addr, attr, false, &params, connection);
	for (;; next = next->ai_next) {
		params.timeout_ms = share_of_time(deadline, next);

		roi_status status = connect_to(device, next->ai_addr, attr, next->ai_next != NULL,
					       &params, connection);
		if (status && params.qp)
			TRY(roi_qp_modify(params.qp, &ROI_STRUCT(roi_qp_params, .state = ROI_QP_RESET),
					  ROI_QP_SET_STATE));
		if (!status || status == ROI_REJECTED || !next->ai_next)
			return status;
	}
}

roi_status roi_connect(roi_device *device, const char *host, uint16_t port,
		       const roi_connection_attr *attr, const roi_connect_params *params,
		       roi_connection **connection)
{
	struct addrinfo *addresses;
	roi_connect_params wanted;

	TRY(object_check(device, KIND_DEVICE));
	CHECK_GIVEN(host);
	TRY(SIZED_READ(&wanted, params));
	CHECK_GIVEN(connection);
	TRY(resolve(host, port, &addresses));

	roi_status status = connect_to_any(device, addresses, attr, wanted, connection);
	freeaddrinfo(addresses);
	return status ? fail(status, "cannot connect to %.128s port %u: %s", host, port,
			     error_message())
		      : ROI_OK;
}
