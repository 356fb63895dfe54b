/* A protocol of its own on bare DDP, with no RDMAP: fetching the squares of 0 to COUNT - 1.
 *
 *   ddp_protocol               serves one client on port 7474
 *   ddp_protocol HOST COUNT    fetches them from there, and prints their sum
 *
 * The byte that DDP leaves to the upper protocol holds the type of a message:
 *
 *   FETCH   untagged, queue 0; the word is the STag of the client's table, the payload the count
 *   DATA    tagged; a slice of the table, placed directly and in any order
 *   DONE    untagged, queue 1; the word is the number of slices */
#include <endian.h>
#include <err.h>
#include <roi/roi.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call) ((call) == ROI_OK ? (void)0 : errx(1, "%s", roi_last_error()))

enum { PORT = 7474, MAX_COUNT = 65536, SLICE = 4096, DEPTH = MAX_COUNT / SLICE + 2 };
enum { FETCH = 1, DATA, DONE };
enum { REQUEST_QUEUE, REPLY_QUEUE };

static uint32_t table[MAX_COUNT];
static roi_device *device;
static roi_cq *cq;
static roi_qp *stream;
static roi_mr *mr;

static roi_sge part_of_table(uint32_t first, uint32_t count)
{
	return (roi_sge){first * sizeof(*table), count * (uint32_t)sizeof(*table),
			 roi_mr_local_key(mr)};
}

static roi_ddp_header next_message(void)
{
	roi_ddp_header header;
	roi_completion done;

	CHECK(roi_cq_wait(cq, 30000, &done));
	if (!roi_ddp_delivered(&done, &header))
		errx(1, "the stream failed: %s", roi_wc_status_text(done.status));
	return header;
}

static void send_slices(uint32_t stag, uint32_t count)
{
	uint32_t slices = (count + SLICE - 1) / SLICE;

	for (uint32_t i = 0; i < count; i++)
		table[i] = htobe32(i * i);
	/* Backwards, since each message says for itself where it goes. */
	for (uint32_t i = slices; i-- > 0;) {
		roi_sge slice = part_of_table(i * SLICE, i == slices - 1 ? count - i * SLICE : SLICE);
		roi_ddp_header data = {
			.tagged = true, .ulp_byte = DATA, .stag = stag, .offset = slice.address};

		CHECK(roi_ddp_send(stream, 0, &data, &slice, 1, 0));
	}

	roi_ddp_header done = {.ulp_byte = DONE, .queue = REPLY_QUEUE, .ulp_word = slices};
	CHECK(roi_ddp_send(stream, 0, &done, NULL, 0, 0));
}

static void serve(roi_client *client)
{
	roi_event event = {.size = sizeof(event)};
	roi_sge count = part_of_table(0, 1);
	roi_connection *listener, *request;

	CHECK(roi_listen(device, NULL, PORT, NULL, &listener));
	CHECK(roi_next_request(listener, ROI_FOREVER, &request));
	CHECK(roi_connection_accept(request, &ROI_STRUCT(roi_connect_params, .qp = stream)));
	CHECK(roi_ddp_post_buffer(stream, 0, REQUEST_QUEUE, &count, 1));

	roi_ddp_header header = next_message();
	if (header.ulp_byte != FETCH || be32toh(table[0]) > MAX_COUNT)
		errx(1, "the client's request is bad");
	send_slices(header.ulp_word, be32toh(table[0]));
	do
		CHECK(roi_event_get(client, ROI_FOREVER, &event));
	while (event.code != ROI_DISCONNECTED_EVENT);
}

static void fetch(const char *host, unsigned long count)
{
	roi_ddp_header request = {
		.ulp_byte = FETCH, .queue = REQUEST_QUEUE, .ulp_word = roi_mr_remote_key(mr)};
	uint32_t payload = htobe32((uint32_t)count), slices = 0;
	roi_connection *connection;
	roi_ddp_header header;
	unsigned long long sum = 0;

	if (count > MAX_COUNT)
		errx(2, "COUNT is at most %d", MAX_COUNT);
	CHECK(roi_connect(device, host, PORT, NULL, &ROI_STRUCT(roi_connect_params, .qp = stream),
			  &connection));
	CHECK(roi_ddp_post_buffer(stream, 0, REPLY_QUEUE, NULL, 0));
	CHECK(roi_ddp_send(stream, 0, &request, &(roi_sge){(uintptr_t)&payload, sizeof(payload), 0}, 1,
			   ROI_SEND_INLINE));
	while ((header = next_message()).ulp_byte == DATA)
		slices++;
	if (header.ulp_byte != DONE || header.ulp_word != slices)
		errx(1, "the server's reply is bad");
	for (unsigned long i = 0; i < count; i++)
		sum += be32toh(table[i]);
	printf("%lu squares in %u slices add up to %llu\n", count, slices, sum);
	CHECK(roi_connection_disconnect(connection));
}

int main(int argc, char **argv)
{
	uint32_t access = ROI_ACCESS_LOCAL_WRITE | (argc == 3 ? ROI_ACCESS_REMOTE_WRITE : 0);
	roi_client *client;
	roi_pd *pd;

	if (argc != 1 && argc != 3)
		errx(2, "usage: ddp_protocol [HOST COUNT]");
	CHECK(roi_attach(&ROI_CLIENT(.name = "ddp protocol"), &client));
	CHECK(roi_device_open(client, NULL, &device));
	CHECK(roi_pd_create(device, &pd));
	CHECK(roi_cq_create(device, &ROI_STRUCT(roi_cq_attr, .entries = 2 * DEPTH), &cq));
	CHECK(roi_qp_create(pd,
			    &ROI_STRUCT(roi_qp_attr, .type = ROI_QP_DDP, .send_cq = cq,
					.receive_cq = cq, .send_requests = DEPTH, .receive_requests = 1,
					.send_sge = 1, .receive_sge = 1,
					.inline_size = sizeof(uint32_t)),
			    &stream));
	CHECK(roi_mr_register(pd,
			      &ROI_STRUCT(roi_mr_attr, .address = table, .length = sizeof(table),
					  .flags = ROI_MR_IOVA, .access = access),
			      &mr));
	if (argc == 3)
		fetch(argv[1], strtoul(argv[2], NULL, 10));
	else
		serve(client);
	return 0;
}
