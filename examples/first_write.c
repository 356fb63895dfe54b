/* A first RDMA Write: the client puts a line of text straight into the server's memory.
 *
 *   first_write                 serves on port 7471
 *   first_write HOST TEXT       writes TEXT there */
#include <ctype.h>
#include <err.h>
#include <roi/roi.h>
#include <stdio.h>
#include <string.h>

#define CHECK(call) ((call) == ROI_OK ? (void)0 : errx(1, "%s", roi_last_error()))

enum { PORT = 7471 };

static char buffer[256];

static void serve(roi_client *client, roi_device *device, roi_qp *qp, roi_mr *mr)
{
	uint32_t key = roi_mr_remote_key(mr);
	roi_event event = {.size = sizeof(event)};
	roi_connection *listener, *request;

	CHECK(roi_listen(device, NULL, PORT, NULL, &listener));
	CHECK(roi_next_request(listener, ROI_FOREVER, &request));
	CHECK(roi_accept(request, &ROI_STRUCT(roi_connect_params, .qp = qp, .private_data = &key,
					      .private_data_length = sizeof(key))));
	do /* The Write needs no call from this end. */
		CHECK(roi_event_get(client, ROI_FOREVER, &event));
	while (event.code != ROI_DISCONNECTED_EVENT);
	for (size_t i = 0; i < sizeof(buffer) && buffer[i]; i++) /* It must not steer the terminal. */
		buffer[i] = isprint((unsigned char)buffer[i]) ? buffer[i] : '?';
	printf("The client wrote: %.*s\n", (int)sizeof(buffer), buffer);
}

static void write_to(const char *host, roi_device *device, roi_cq *cq, roi_qp *qp, roi_mr *mr)
{
	roi_sge text = {0, sizeof(buffer), roi_mr_local_key(mr)};
	roi_send request = {
		.opcode = ROI_OP_WRITE, .flags = ROI_SEND_SIGNALED, .sge = &text, .sge_count = 1};
	roi_connection_info server = {.size = sizeof(server)};
	roi_connection *connection;
	roi_completion done;

	CHECK(roi_connect(device, host, PORT, NULL, &ROI_STRUCT(roi_connect_params, .qp = qp),
			  &connection));
	CHECK(roi_connection_query(connection, &server));
	memcpy(&request.remote_key, server.private_data, sizeof(request.remote_key));
	CHECK(roi_post_send(qp, &request, 1, NULL));
	CHECK(roi_cq_wait(cq, 5000, &done));
	if (done.status != ROI_WC_OK)
		errx(1, "%s", roi_wc_status_text(done.status));
	CHECK(roi_connection_disconnect(connection));
}

int main(int argc, char **argv)
{
	roi_client *client;
	roi_device *device;
	roi_pd *pd;
	roi_cq *cq;
	roi_qp *qp;
	roi_mr *mr;

	if (argc != 1 && argc != 3)
		errx(2, "usage: first_write [HOST TEXT]");
	CHECK(roi_attach(&ROI_CLIENT(.name = "first write"), &client));
	CHECK(roi_device_open(client, NULL, &device));
	CHECK(roi_pd_create(device, &pd));
	CHECK(roi_cq_create(device, &ROI_STRUCT(roi_cq_attr, .entries = 1), &cq));
	CHECK(roi_qp_create(pd,
			    &ROI_STRUCT(roi_qp_attr, .send_cq = cq, .receive_cq = cq,
					.send_requests = 1, .send_sge = 1),
			    &qp));
	/* With ROI_MR_IOVA, requests address the buffer from 0, so the peer needs only the key. */
	CHECK(roi_mr_register(pd,
			      &ROI_STRUCT(roi_mr_attr, .address = buffer, .length = sizeof(buffer),
					  .flags = ROI_MR_IOVA,
					  .access = ROI_ACCESS_LOCAL_WRITE | ROI_ACCESS_REMOTE_WRITE),
			      &mr));
	snprintf(buffer, sizeof(buffer), "%s", argc == 3 ? argv[2] : "");
	if (argc == 3)
		write_to(argv[1], device, cq, qp, mr);
	else
		serve(client, device, qp, mr);
	return 0;
}
