/* A libroi program that a test drives, one command a line, through standard input and output.
 *
 * All its regions and buffers lie in one arena, which the test can read whole: what lies between them
 * is guard memory. Arguments are numbers, then perhaps an IP address or bytes in hexadecimal. Answers
 * are name=number and name=:hexadecimal. Any failed call ends the program. */
#include <roi/roi.h>

#include <arpa/inet.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum { ARENA_SIZE = 256 << 10, GUARD = 0xa5, MAX_OBJECTS = 4096, QUEUE_DEPTH = 64 };

#define MUST(call) must(call, #call)

struct end {
	roi_connection *connection;
	roi_cq *cq;
	roi_qp *qp;
};

static _Alignas(4096) uint8_t arena[ARENA_SIZE];
static roi_client *client;
static roi_device *device;
static roi_pd *domains[2];
static roi_mr *regions[MAX_OBJECTS]; /* the first is the whole arena, with no remote right */
static roi_mw *windows[MAX_OBJECTS];
static struct end ends[MAX_OBJECTS];
static unsigned region_count, window_count, end_count;
static uint32_t region_flags;
static char *arguments;

static void fail(const char *what, const char *why)
{
	fprintf(stderr, "target: %s: %s\n", what, why);
	exit(1);
}

static void must(roi_status status, const char *call)
{
	if (status != ROI_OK)
		fail(call, roi_last_error());
}

static unsigned next_index(unsigned *count)
{
	if (*count == MAX_OBJECTS)
		fail("objects", "too many");
	return (*count)++;
}

static const char *take_word(void)
{
	const char *word = strsep(&arguments, " \n");
	return word ? word : "";
}

static uint64_t take_number(void)
{
	return strtoull(take_word(), NULL, 10);
}

static uint32_t take_bytes(uint8_t *bytes, size_t room)
{
	uint32_t count = 0;
	for (const char *hex = take_word(); count < room && hex[0] && hex[1]; hex += 2)
		bytes[count++] = (uint8_t)strtoul((char[]){hex[0], hex[1], '\0'}, NULL, 16);
	return count;
}

static struct end *take_end(void)
{
	return &ends[take_number()];
}

static struct sockaddr_in take_address(void)
{
	struct sockaddr_in address = {.sin_family = AF_INET};
	address.sin_port = htons((uint16_t)take_number());
	inet_pton(AF_INET, take_word(), &address.sin_addr);
	return address;
}

static roi_sge take_buffer(void)
{
	roi_sge sge = {.key = roi_mr_local_key(regions[0])};
	sge.address = (uintptr_t)(arena + take_number());
	sge.length = (uint32_t)take_number();
	return sge;
}

static void say(const char *name, uint64_t value)
{
	printf("%s=%" PRIu64 " ", name, value);
}

static void say_bytes(const char *name, const void *bytes, size_t count)
{
	printf("%s=:", name);
	for (const uint8_t *byte = bytes; count--; byte++) {
		putchar_unlocked("0123456789abcdef"[*byte >> 4]);
		putchar_unlocked("0123456789abcdef"[*byte & 15]);
	}
	putchar(' ');
}

static void do_dump(void)
{
	uint64_t length = take_number();
	say_bytes("memory", arena, length && length < sizeof(arena) ? length : sizeof(arena));
}

static void do_store(void)
{
	uint64_t offset = take_number();
	take_bytes(arena + offset, sizeof(arena) - offset);
}

/* offset length access domain iova; an iova of 0 stands for the address */
static void do_register(void)
{
	roi_sge range = take_buffer();
	roi_mr_attr attr = ROI_STRUCT(roi_mr_attr, .address = (void *)(uintptr_t)range.address,
				      .length = range.length, .access = (uint32_t)take_number());
	roi_pd *pd = domains[take_number()];
	attr.iova = take_number();
	attr.flags = region_flags | (attr.iova ? ROI_MR_IOVA : 0);
	unsigned index = next_index(&region_count);
	MUST(roi_mr_register(pd, &attr, &regions[index]));
	say("index", index);
	say("key", roi_mr_remote_key(regions[index]));
	say("address", attr.iova ? attr.iova : range.address);
}

static void register_arena(void)
{
	roi_mr_attr whole = ROI_STRUCT(roi_mr_attr, .address = arena, .length = sizeof(arena),
				       .access = ROI_ACCESS_LOCAL_WRITE, .flags = region_flags);
	MUST(roi_mr_register(domains[0], &whole, &regions[0]));
}

/* From now on all memory is relaxed. */
static void do_relax(void)
{
	region_flags = ROI_MR_RELAXED;
	MUST(roi_mr_deregister(regions[0]));
	register_arena();
}

static void do_deregister(void)
{
	roi_mr **region = &regions[take_number()];
	MUST(roi_mr_deregister(*region));
	*region = NULL;
}

/* end region offset length access */
static void do_bind(void)
{
	struct end *end = take_end();
	roi_send bind = {.opcode = ROI_OP_BIND, .flags = ROI_SEND_SIGNALED};
	bind.bind.region_key = roi_mr_local_key(regions[take_number()]);
	roi_sge range = take_buffer();
	bind.bind.address = range.address;
	bind.bind.length = range.length;
	bind.bind.access = (uint16_t)take_number();
	roi_mw **window = &windows[next_index(&window_count)];
	MUST(roi_mw_create(domains[0], ROI_MW_PER_QP, window));
	bind.bind.mw = *window;
	uint32_t key = roi_mw_key(*window) ^ 1;
	bind.bind.key_tag = (uint8_t)key;
	MUST(roi_post_send(end->qp, &bind, 1, NULL));
	say("key", key);
	say("address", range.address);
}

static struct end *new_end(void)
{
	unsigned index = next_index(&end_count);
	say("end", index);
	return &ends[index];
}

static void make_queues(struct end *end)
{
	MUST(roi_cq_create(device, &ROI_STRUCT(roi_cq_attr, .entries = 2 * QUEUE_DEPTH), &end->cq));
	roi_qp_attr attr = ROI_STRUCT(roi_qp_attr, .send_cq = end->cq, .receive_cq = end->cq,
				      .send_requests = QUEUE_DEPTH, .receive_requests = QUEUE_DEPTH,
				      .send_sge = 1, .receive_sge = 1, .context = end);
	MUST(roi_qp_create(domains[0], &attr, &end->qp));
}

static void make_connection(struct end *end)
{
	MUST(roi_connection_create(device, &ROI_STRUCT(roi_connection_attr, .context = end),
				   &end->connection));
}

static void do_listen(void)
{
	struct end *end = new_end();
	struct sockaddr_in address = take_address();
	make_connection(end);
	MUST(roi_connection_bind(end->connection, (struct sockaddr *)&address));
	MUST(roi_connection_listen(end->connection, 0));
	roi_connection_info info = {.size = sizeof(info)};
	MUST(roi_connection_query(end->connection, &info));
	say("port", ntohs(((struct sockaddr_in *)&info.local)->sin_port));
}

/* ird ord private-data */
static roi_connect_params take_params(struct end *end)
{
	static uint8_t data[ROI_MAX_PRIVATE_DATA];
	make_queues(end);
	roi_connect_params params = ROI_STRUCT(roi_connect_params, .qp = end->qp, .private_data = data);
	params.peer_read_depth = (uint8_t)take_number();
	params.read_depth = (uint8_t)take_number();
	params.private_data_length = take_bytes(data, sizeof(data));
	return params;
}

static void do_dial(void)
{
	struct end *end = new_end();
	struct sockaddr_in address = take_address();
	roi_connect_params params = take_params(end);
	make_connection(end);
	MUST(roi_connection_dial(end->connection, (struct sockaddr *)&address, &params));
}

static void do_accept(void)
{
	struct end *end = take_end();
	roi_connect_params params = take_params(end);
	MUST(roi_connection_accept(end->connection, &params));
}

static void do_reject(void)
{
	struct end *end = take_end();
	uint8_t data[ROI_MAX_PRIVATE_DATA];
	uint32_t length = take_bytes(data, sizeof(data));
	MUST(roi_connection_reject(end->connection, data, length));
}

static void do_disconnect(void)
{
	MUST(roi_connection_disconnect(take_end()->connection));
}

static void do_describe(void)
{
	roi_connection_info info = {.size = sizeof(info)};
	MUST(roi_connection_query(take_end()->connection, &info));
	say("ird", info.peer_read_depth);
	say("ord", info.read_depth);
	say("peer_is_roi", info.peer_is_roi);
	say_bytes("private_data", info.private_data, info.private_data_length);
	say_bytes("cause", info.cause, strlen(info.cause));
	say_bytes("identity", info.peer_identity, strlen(info.peer_identity));
}

static void do_inspect(void)
{
	roi_qp_report report = {.size = sizeof(report)};
	MUST(roi_qp_inspect(take_end()->qp, &report));
	say("placed_early", report.placed_early);
	say_bytes("link", report.link, strlen(report.link));
}

/* A queue pair to connect by hand. */
static void do_create(void)
{
	struct end *end = new_end();
	make_queues(end);
	roi_qp_params params = ROI_STRUCT(roi_qp_params, .state = ROI_QP_INIT,
					  .access = ROI_ACCESS_REMOTE_READ | ROI_ACCESS_REMOTE_WRITE);
	MUST(roi_qp_modify(end->qp, &params,
			   ROI_QP_SET_STATE | ROI_QP_SET_PKEY_INDEX | ROI_QP_SET_PORT |
				   ROI_QP_SET_ACCESS));
	say("number", roi_qp_number(end->qp));
}

/* end peer-number timeout peer-gid */
static void do_ready(void)
{
	struct end *end = take_end();
	roi_qp_params params = ROI_STRUCT(roi_qp_params, .state = ROI_QP_RTR, .path_mtu = 1024,
					  .peer_qp_number = (uint32_t)take_number(), .read_depth = 1,
					  .peer_read_depth = 1, .retry_count = 7,
					  .rnr_retry = ROI_RNR_FOREVER, .route.hop_limit = 64);
	params.timeout = (uint8_t)take_number();
	inet_pton(AF_INET6, take_word(), params.route.gid.raw);
	MUST(roi_qp_modify(end->qp, &params,
			   ROI_QP_SET_STATE | ROI_QP_SET_ROUTE | ROI_QP_SET_PATH_MTU |
				   ROI_QP_SET_PEER_QP_NUMBER | ROI_QP_SET_RECEIVE_PSN |
				   ROI_QP_SET_PEER_READ_DEPTH | ROI_QP_SET_MIN_RNR_TIMER));
	params.state = ROI_QP_RTS;
	MUST(roi_qp_modify(end->qp, &params,
			   ROI_QP_SET_STATE | ROI_QP_SET_TIMEOUT | ROI_QP_SET_RETRY_COUNT |
				   ROI_QP_SET_RNR_RETRY | ROI_QP_SET_SEND_PSN | ROI_QP_SET_READ_DEPTH));
}

/* end offset length; the offset is also its id */
static void do_receive(void)
{
	struct end *end = take_end();
	roi_sge sge = take_buffer();
	roi_receive receive = {.id = sge.address - (uintptr_t)arena, .sge = &sge, .sge_count = 1};
	MUST(roi_post_receive(end->qp, &receive, 1, NULL));
}

/* end offset length opcode flags key address immediate operand compare operand-mask compare-mask */
static void do_post(void)
{
	struct end *end = take_end();
	roi_sge sge = take_buffer();
	roi_send send = {
		.id = sge.address - (uintptr_t)arena, .sge = &sge, .sge_count = sge.length > 0};
	send.opcode = (roi_opcode)take_number();
	send.flags = (uint32_t)take_number() | ROI_SEND_SIGNALED;
	send.remote_key = (uint32_t)take_number();
	send.remote_address = take_number();
	send.immediate = take_number();
	send.atomic.operand = take_number();
	send.atomic.compare = take_number();
	send.atomic.operand_mask = take_number();
	send.atomic.compare_mask = take_number();
	roi_status status = roi_post_send(end->qp, &send, 1, NULL);
	say("status", status);
	if (status != ROI_OK)
		say_bytes("cause", roi_last_error(), strlen(roi_last_error()));
}

/* end milliseconds */
static void do_poll(void)
{
	struct end *end = take_end();
	roi_completion completion;
	uint32_t count;
	for (uint64_t left = take_number();; left--) {
		MUST(roi_cq_poll(end->cq, &completion, 1, &count));
		if (count)
			break;
		if (!left)
			return;
		poll(NULL, 0, 1);
	}
	say("id", completion.id);
	say("status", completion.status);
	say("opcode", completion.opcode);
	say("length", completion.length);
	say("flags", completion.flags);
	say("immediate", completion.immediate);
	say("invalidated", completion.invalidated_key);
}

/* milliseconds */
static void do_event(void)
{
	roi_event event = {.size = sizeof(event)};
	if (roi_event_get(client, (int)take_number(), &event) == ROI_TIMEOUT)
		return;
	say("code", event.code);
	say("status", event.status);
	if (event.code == ROI_CONNECT_REQUEST_EVENT) {
		struct end *end = new_end();
		end->connection = event.connection;
		roi_connection_set_context(end->connection, end);
	} else if (event.connection || event.qp) {
		say("end", (uint64_t)((struct end *)event.context - ends));
	}
}

static void destroy_end(struct end *end)
{
	if (end->connection)
		MUST(roi_connection_destroy(end->connection));
	if (end->qp)
		MUST(roi_qp_destroy(end->qp));
	if (end->cq)
		MUST(roi_cq_destroy(end->cq));
	*end = (struct end){0};
}

static void do_destroy(void)
{
	destroy_end(take_end());
}

static void do_limit(void)
{
	rlim_t descriptors = take_number();
	if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){descriptors, descriptors}))
		fail("setrlimit", "refused");
}

static const struct {
	const char *name;
	void (*run)(void);
} commands[] = {
	{"dump", do_dump},	   {"store", do_store},
	{"register", do_register}, {"deregister", do_deregister},
	{"bind", do_bind},	   {"listen", do_listen},
	{"dial", do_dial},	   {"accept", do_accept},
	{"reject", do_reject},	   {"disconnect", do_disconnect},
	{"describe", do_describe}, {"create", do_create},
	{"ready", do_ready},	   {"receive", do_receive},
	{"post", do_post},	   {"poll", do_poll},
	{"event", do_event},	   {"destroy", do_destroy},
	{"limit", do_limit},	   {"relax", do_relax},
	{"inspect", do_inspect},
};

static void obey(char *line)
{
	arguments = line;
	const char *name = take_word();
	for (size_t i = 0; i < sizeof(commands) / sizeof(commands[0]); i++) {
		if (strcmp(name, commands[i].name) == 0) {
			commands[i].run();
			putchar('\n');
			fflush(stdout);
			return;
		}
	}
	fail(name, "no such command");
}

static void set_up(const char *device_name)
{
	memset(arena, GUARD, sizeof(arena));
	MUST(roi_attach(&ROI_CLIENT(.name = "target"), &client));
	MUST(roi_device_open(client, device_name, &device));
	MUST(roi_pd_create(device, &domains[0]));
	MUST(roi_pd_create(device, &domains[1]));
	next_index(&region_count);
	register_arena();
}

static void tear_down(void)
{
	for (unsigned i = 0; i < end_count; i++)
		destroy_end(&ends[i]);
	for (unsigned i = 0; i < window_count; i++)
		MUST(roi_mw_destroy(windows[i]));
	for (unsigned i = 0; i < region_count; i++)
		if (regions[i])
			MUST(roi_mr_deregister(regions[i]));
	MUST(roi_pd_destroy(domains[0]));
	MUST(roi_pd_destroy(domains[1]));
	MUST(roi_device_close(device));
	MUST(roi_detach(client));
}

int main(int argc, char **argv)
{
	set_up(argc > 1 ? argv[1] : NULL);
	char *line = NULL;
	for (size_t room = 0; getline(&line, &room, stdin) > 0;)
		obey(line);
	free(line);
	tear_down();
	return 0;
}
