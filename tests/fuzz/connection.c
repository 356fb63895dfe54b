/* A whole standard connection through the real engine, whose peer is a loopback socket that sends the
 * input.
 *
 * The input is a byte of options and the frames that follow start-up. Keys are random, so the words
 * KEY0 to KEY2 in it stand for those of the three regions. Whatever comes, the connection must end,
 * each request must complete exactly once, and the peer must reach only what it was granted. */
#include "victim.h"

enum options {
	RECEIVES = 2,
	SENDS = 4,
	READS = 8,
	ATOMICS = 16,
	MARKERS = 32,
	PAD = 64,
};
enum { PADDING = 40000 };

static roi_cq *cq;

/* Passes over the queue pair's own events. */
static roi_event await_connection_event(void)
{
	roi_event event = {.size = sizeof event};

	do
		OK(roi_event_get(client, PATIENCE_MS, &event));
	while (!event.connection);
	return event;
}

static void put(int fd, const void *bytes, size_t length)
{
	REQUIRE(send(fd, bytes, length, MSG_NOSIGNAL) == (ssize_t)length);
}

static int dial(uint16_t port, uint8_t options)
{
	uint8_t request[24] = "MPA ID Req Frame\x10\x02\x00\x04\x80\x04\x80\x04";
	int fd = connect_to(port);

	request[16] |= options & MARKERS ? 0x80 : 0;
	put(fd, request, sizeof request);
	return fd;
}

/* Takes the Reply and, unless that rejects, sends an empty Write. */
static bool greet(int fd)
{
	static const uint8_t empty_write[20] = "\x00\x0e\xc1\x40";
	uint8_t reply[24];

	REQUIRE(poll(&(struct pollfd){fd, POLLIN, 0}, 1, PATIENCE_MS) == 1);
	if (recv(fd, reply, sizeof reply, MSG_WAITALL) != sizeof reply || reply[16] & 0x20)
		return false;
	put(fd, empty_write, sizeof empty_write);
	return true;
}

/* These two return a bit for each request, by its id. */

static unsigned post_receives(roi_qp *qp, unsigned id)
{
	uint32_t key = roi_mr_local_key(regions[OPEN]);
	roi_sge sge[] = {{REGION_IOVA, 10, key}, {REGION_IOVA + REGION_SIZE - 20000, 20000, key}};
	roi_receive receives[] = {
		{id, sge, 2, 0}, {id + 1, sge, 1, 0}, {id + 2, NULL, 0, 0}, {id + 3, sge + 1, 1, 0}};

	OK(roi_post_receive(qp, receives, 4, NULL));
	return 0x0fU << id;
}

static unsigned post_sends(roi_qp *qp, uint8_t options)
{
	static const struct {
		uint8_t option;
		roi_opcode opcode;
		uint32_t length;
	} plan[] = {{SENDS, ROI_OP_SEND, 100},	  {READS, ROI_OP_READ, 16},
		    {SENDS, ROI_OP_WRITE, 20000}, {ATOMICS, ROI_OP_FETCH_ADD, 8},
		    {READS, ROI_OP_READ, 20000},  {SENDS, ROI_OP_SEND, 0}};
	unsigned posted = 0;

	for (unsigned i = 0; i < sizeof plan / sizeof plan[0]; i++) {
		roi_sge sge = {REGION_IOVA + REGION_SIZE - plan[i].length, plan[i].length,
			       roi_mr_local_key(regions[OPEN])};
		roi_send request = {.id = 4 + i,
				    .opcode = plan[i].opcode,
				    .flags = ROI_SEND_SIGNALED,
				    .sge = &sge,
				    .sge_count = sge.length != 0,
				    .remote_key = 0x100};

		if (!(options & plan[i].option))
			continue;
		OK(roi_post_send(qp, &request, 1, NULL));
		posted |= 1U << request.id;
	}
	return posted;
}

/* The STag that the engine's first Read Request names for its response, or 0 if none has come yet. */
static uint32_t peek_at_sink(int fd)
{
	static const uint8_t opening[] = {0x41, 0x41, 0, 0, 0, 0, 0, 0, 0, 1};
	uint8_t bytes[1024] = {0};
	ssize_t got = recv(fd, bytes, sizeof bytes / 2, MSG_PEEK | MSG_DONTWAIT);
	const uint8_t *header = got > 0 ? memmem(bytes, (size_t)got, opening, sizeof opening) : NULL;
	uint32_t stag = 0;

	if (header)
		memcpy(&stag, header + 18, sizeof stag);
	return ntohl(stag);
}

/* Sends the bytes and then ends, while reading until the engine ends too. */
static void converse(int fd, const uint8_t *bytes, size_t size)
{
	static uint8_t answer[65536];
	bool knows_secret = memmem(bytes, size, secret, 4);

	for (ssize_t got = -1; got != 0;) {
		ssize_t sent = size ? send(fd, bytes, size, MSG_NOSIGNAL | MSG_DONTWAIT) : 0;

		bytes += sent > 0 ? sent : 0;
		size -= sent >= 0 ? (size_t)sent : errno == EAGAIN ? 0 : size;
		if (!size)
			shutdown(fd, SHUT_WR);
		REQUIRE(poll(&(struct pollfd){fd, size ? POLLIN | POLLOUT : POLLIN, 0}, 1,
			     PATIENCE_MS) == 1);
		got = recv(fd, answer, sizeof answer, MSG_DONTWAIT);
		if (got < 0 && errno != EAGAIN)
			return;
		REQUIRE(got <= 0 || knows_secret ||
			!memmem(answer, (size_t)got, secret, sizeof secret));
	}
}

static void expect_completions(unsigned pending)
{
	roi_completion completion;
	uint32_t count;

	while (pending) {
		OK(roi_cq_wait(cq, PATIENCE_MS, &completion));
		REQUIRE(completion.id < 32 && pending & 1U << completion.id);
		pending &= ~(1U << completion.id);
	}
	OK(roi_cq_poll(cq, &completion, 1, &count));
	REQUIRE(count == 0);
}

static void play_connection(uint8_t options, uint8_t *bytes, size_t size)
{
	int fd = dial(listening_port, options);
	roi_connection *connection = await_connection_event().connection;
	roi_qp *qp = create_qp(pd, cq, ROI_QP_RC);

	OK(roi_connection_accept(connection, &ROI_STRUCT(roi_connect_params, .qp = qp)));
	REQUIRE(greet(fd));
	REQUIRE(await_connection_event().code == ROI_CONNECTED_EVENT);

	unsigned pending = (options & RECEIVES ? post_receives(qp, 0) : 0) | post_sends(qp, options);

	substitute(bytes, size, "SINK", peek_at_sink(fd));
	converse(fd, bytes, size);
	REQUIRE(await_connection_event().code == ROI_DISCONNECTED_EVENT);
	expect_completions(pending);
	OK(roi_connection_destroy(connection));
	OK(roi_qp_destroy(qp));
	close(fd);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (!size)
		return 0;
	if (!client) {
		set_up_victim();
		cq = create_cq();
	}

	size_t length = size - 1 + (data[0] & PAD ? PADDING : 0);
	uint8_t *bytes = calloc(1, length + 1);

	REQUIRE(bytes);
	memcpy(bytes, data + 1, size - 1);
	substitute_keys(bytes, size - 1);
	play_connection(data[0], bytes, length);
	expect_memory_intact();
	free(bytes);
	return 0;
}
