/* The end that answers one client's tests at a time. */
#include "cli/bench/bench.h"
#include "cli/common/output.h"

#include <netdb.h>
#include <stdio.h>

/* Each of these runs until the client disconnects. */

static void echo(struct bench_end *end)
{
	for (uint64_t round = 0; bench_await_message(end, round) &&
				 bench_post(end, end->test.opcode, end->inbox, 1, false) &&
				 bench_post_receives(end);)
		round++;
}

static void absorb(struct bench_end *end)
{
	while (bench_poll(end) && bench_post_receives(end))
		;
}

static bool accept_test(struct bench_end *end)
{
	struct bench_hello hello = bench_hello(end);
	roi_connect_params params =
		ROI_STRUCT(roi_connect_params, .qp = end->qp, .private_data = &hello,
			   .private_data_length = sizeof(hello));

	if (roi_connection_accept(end->connection, &params))
		return bench_fail(end, "%s", roi_last_error());
	return bench_post_receives(end);
}

static void serve_request(roi_device *device, roi_connection *request)
{
	struct bench_test test;
	struct bench_end end;
	uint64_t address;
	uint32_t key;

	if (!bench_read_hello(request, &test, &address, &key)) {
		caution("rejected a request that is not from this version of roi bench");
		roi_connection_destroy(request);
		return;
	}

	bool opened = bench_open(&end, device, &test);
	end.connection = request;
	end.peer_address = address;
	end.peer_key = key;
	if (opened && accept_test(&end))
		(test.kind == BENCH_LATENCY && test.opcode != ROI_OP_READ ? echo : absorb)(&end);
	if (!end.flushed)
		caution("a test failed: %s", end.problem);
	bench_close(&end);
}

static void announce(roi_connection *listener)
{
	roi_connection_info info = {.size = sizeof(info)};
	char port[NI_MAXSERV] = "";

	roi_connection_query(listener, &info);
	getnameinfo((struct sockaddr *)&info.local, sizeof(info.local), NULL, 0, port, sizeof(port),
		    NI_NUMERICSERV);
	printf("Serving on port %s. On the other host, run: roi bench --port %s THIS_HOST\n", port,
	       port);
	fflush(stdout);
}

int bench_serve(roi_client *client, roi_device *device, const char *host, uint16_t port)
{
	roi_event event = {.size = sizeof(event)};
	roi_connection *listener;
	roi_status status;

	if (roi_listen(device, host, port, NULL, &listener))
		return complain(EXIT_FAILURE, "%s", roi_last_error());
	announce(listener);
	while ((status = roi_event_get(client, ROI_FOREVER, &event)) == ROI_OK ||
	       status == ROI_INTERRUPTED)
		if (status == ROI_OK && event.code == ROI_CONNECT_REQUEST_EVENT)
			serve_request(device, event.connection);
	complain(EXIT_FAILURE, "%s", roi_last_error());
	roi_connection_destroy(listener);
	return EXIT_FAILURE;
}
