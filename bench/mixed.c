/* Writes, fetch-and-adds, Reads and Sends in both directions, each checked, until the client gets
 * SIGTERM. It asks for failover, prints each change of path, and ends with its longest pause.
 *
 *   mixed [--no-failover]           serves on port 7472
 *   mixed [--no-failover] HOST      connects there */
#include <err.h>
#include <inttypes.h>
#include <roi/roi.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#define OK(call) ((call) == ROI_OK ? (void)0 : errx(1, "%s", roi_last_error()))
#define CHECK(condition) ((condition) ? (void)0 : errx(1, "wrong: %s", #condition))

enum { PORT = 7472, WINDOW = 8, STEPS = 4, MOST_WORDS = 1 << 16, RECEIVES = 4 * WINDOW, WAIT_MS = 20 };

struct note {
	uint64_t round, is_last;
};

struct slot {
	uint64_t source[MOST_WORDS], sink[MOST_WORDS], exposed[MOST_WORDS], fetched;
	struct note note;
};

static struct memory {
	struct slot slots[WINDOW];
	struct note inbox[RECEIVES];
	uint64_t counter;
} memory;

static roi_client *client;
static roi_cq *cq;
static roi_qp *qp;
static roi_mr *mr;
static uint32_t peer_key;
static uint64_t posted, finished, received;
static bool peer_has_ended, disconnected;
static volatile sig_atomic_t stopping;

static double milliseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

/* From one word to MOST_WORDS, with every order of size as likely. */
static uint32_t words_in(uint64_t round)
{
	uint64_t hash = (round + 1) * 0x9e3779b97f4a7c15U;

	return 1 + (uint32_t)((hash >> 16) % MOST_WORDS >> (hash >> 60));
}

/* The region is addressed from 0, and is laid out alike at both ends. */
static uint64_t place_of(const void *bytes)
{
	return (uint64_t)((const char *)bytes - (const char *)&memory);
}

static void post(roi_opcode opcode, const void *local, size_t length, const void *remote)
{
	roi_sge sge = {place_of(local), (uint32_t)length, roi_mr_local_key(mr)};
	roi_send request = {.id = posted,
			    .opcode = opcode,
			    .flags = opcode == ROI_OP_SEND ? ROI_SEND_SIGNALED : 0,
			    .sge = &sge,
			    .sge_count = 1,
			    .remote_key = peer_key,
			    .remote_address = place_of(remote),
			    .atomic.operand = opcode == ROI_OP_FETCH_ADD};

	OK(roi_post_send(qp, &request, 1, NULL));
}

static void post_note(bool is_last)
{
	struct note *note = &memory.slots[posted % WINDOW].note;

	*note = (struct note){posted, is_last};
	post(ROI_OP_SEND, note, sizeof *note, note);
}

static void post_round(void)
{
	struct slot *slot = &memory.slots[posted % WINDOW];
	size_t words = words_in(posted);

	for (size_t i = 0; i < words; i++)
		slot->source[i] = posted << 32 | i;
	post(ROI_OP_WRITE, slot->source, 8 * words, slot->exposed);
	post(ROI_OP_FETCH_ADD, &slot->fetched, 8, &memory.counter);
	post(ROI_OP_READ, slot->sink, 8 * words, slot->exposed);
	post_note(false);
	posted++;
}

static void post_receive(uint64_t number)
{
	roi_sge sge = {place_of(&memory.inbox[number % RECEIVES]), sizeof(struct note),
		       roi_mr_local_key(mr)};

	OK(roi_post_receive(qp, &(roi_receive){.sge = &sge, .sge_count = 1}, 1, NULL));
}

static void check_round(uint64_t round)
{
	const struct slot *slot = &memory.slots[round % WINDOW];

	CHECK(round == finished);
	CHECK(slot->fetched == round);
	for (size_t i = 0; i < words_in(round); i++)
		CHECK(slot->sink[i] == (round << 32 | i));
	finished++;
}

static void check_note(void)
{
	const struct note *note = &memory.inbox[received % RECEIVES];

	CHECK(note->round == received);
	peer_has_ended = note->is_last;
	if (peer_has_ended)
		CHECK(memory.counter == received);
	else
		post_receive(received++ + RECEIVES);
}

static roi_qp_report inspect(void)
{
	roi_qp_report report = {.size = sizeof report};

	OK(roi_qp_inspect(qp, &report));
	return report;
}

static void take_events(int timeout_ms)
{
	roi_event event = {.size = sizeof event};

	for (; roi_event_get(client, timeout_ms, &event) == ROI_OK; timeout_ms = 0) {
		disconnected |= event.code == ROI_DISCONNECTED_EVENT;
		if (event.code == ROI_QP_MIGRATED_EVENT) {
			roi_qp_report report = inspect();

			printf("migration %" PRIu64 ": %s\n", report.migrations, report.peer);
		}
	}
}

/* False if none came. */
static bool take_completion(void)
{
	roi_completion done;

	take_events(0);

	roi_status status = roi_cq_wait(cq, WAIT_MS, &done);

	if (status == ROI_TIMEOUT || status == ROI_INTERRUPTED)
		return false;
	OK(status);
	if (done.status != ROI_WC_OK)
		errx(1, "%s: %s", roi_wc_status_text(done.status), inspect().cause);
	if (done.opcode == ROI_OP_RECEIVE)
		check_note();
	else if (done.id < posted)
		check_round(done.id);
	return true;
}

/* Returns the longest time in which no round finished. */
static double run_rounds(void)
{
	double longest = 0, last = milliseconds();

	while (!(stopping || peer_has_ended) || finished < posted) {
		uint64_t before = finished;

		while (!stopping && !peer_has_ended && posted - finished < WINDOW)
			post_round();
		if (!take_completion() || finished == before)
			continue;

		double now = milliseconds();

		if (!before)
			puts("running");
		else if (now - last > longest)
			longest = now - last;
		last = now;
	}
	return longest;
}

static roi_device *set_up(uint32_t qp_flags)
{
	uint32_t access = ROI_ACCESS_LOCAL_WRITE | ROI_ACCESS_REMOTE_WRITE | ROI_ACCESS_REMOTE_READ |
			  ROI_ACCESS_REMOTE_ATOMIC;
	roi_device *device;
	roi_pd *pd;

	OK(roi_attach(&ROI_CLIENT(.name = "mixed"), &client));
	OK(roi_device_open(client, NULL, &device));
	OK(roi_pd_create(device, &pd));
	OK(roi_cq_create(device, &ROI_STRUCT(roi_cq_attr, .entries = STEPS * WINDOW + RECEIVES), &cq));
	OK(roi_qp_create(pd,
			 &ROI_STRUCT(roi_qp_attr, .flags = qp_flags, .send_cq = cq, .receive_cq = cq,
				     .send_requests = STEPS * WINDOW, .receive_requests = RECEIVES,
				     .send_sge = 1, .receive_sge = 1),
			 &qp));
	OK(roi_mr_register(pd,
			   &ROI_STRUCT(roi_mr_attr, .address = &memory, .length = sizeof memory,
				       .flags = ROI_MR_IOVA, .access = access),
			   &mr));
	return device;
}

static roi_connection *meet(roi_device *device, const char *host)
{
	uint32_t key = roi_mr_remote_key(mr);
	roi_connect_params params = ROI_STRUCT(roi_connect_params, .qp = qp, .private_data = &key,
					       .private_data_length = sizeof key);
	roi_connection_info info = {.size = sizeof info};
	roi_connection *listener, *connection;

	if (host) {
		OK(roi_connect(device, host, PORT, NULL, &params, &connection));
	} else {
		OK(roi_listen(device, "0.0.0.0", PORT, NULL, &listener));
		OK(roi_next_request(listener, ROI_FOREVER, &connection));
		OK(roi_connection_accept(connection, &params));
	}
	OK(roi_connection_query(connection, &info));
	memcpy(&peer_key, info.private_data, sizeof peer_key);
	return connection;
}

static void stop(int signal)
{
	stopping = signal;
}

int main(int argc, char **argv)
{
	bool fails_over = argc < 2 || strcmp(argv[1], "--no-failover") != 0;
	const char *host = argv[1 + !fails_over];

	if (argc > 2 + !fails_over)
		errx(2, "usage: mixed [--no-failover] [HOST]");
	setlinebuf(stdout);
	if (host)
		signal(SIGTERM, stop);

	roi_connection *connection = meet(set_up(fails_over ? ROI_QP_FAILOVER : 0), host);

	for (uint64_t number = 0; number < RECEIVES; number++)
		post_receive(number);

	double pause = run_rounds();
	roi_qp_report report = inspect();

	post_note(true);
	while (!peer_has_ended)
		take_completion();
	if (host)
		OK(roi_connection_disconnect(connection));
	while (!disconnected)
		take_events(ROI_FOREVER);
	printf("rounds %" PRIu64 "\npaths %" PRIu64 ": %s\npause_ms %.1f\n", finished,
	       report.path_count, report.paths, pause);
	return 0;
}
