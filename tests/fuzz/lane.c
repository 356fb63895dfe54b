/* Trunks through the real engine, against a hostile roi peer on loopback.
 *
 * The input is a script: each move is a byte that picks it and a line or an end, and then its
 * arguments. The peer calls, answers, sends any frame and cuts its lines. The program accepts, dials,
 * posts and destroys. In frames the words KEY0 to KEY2, QPN0 to QPN3, PEER, SINK and DOOR stand for
 * what is random.
 *
 * Whatever comes, a lane must answer or end, each request must complete exactly once, a wrong proof
 * must be turned away, and the peer must reach neither memory nor a connection that it was not granted.
 *
 * Failover is off, and the only port that the victim is told of is the peer's own, so it dials no
 * other.
 */
#include "line.h"

enum { LINES = 4, ENDS = 4, MOST_MOVES = 64, QKEY = 7, CALL_MS = 5 };

struct end {
	roi_cq *cq;
	roi_qp *qp;
	roi_connection *connection;
	roi_qp_type type;
	uint32_t posted, pending; /* a count, and a bit for each request by its id */
};

static struct line lines[LINES];
static struct end ends[ENDS], bystanders[2];
static int own_listener;
static uint16_t own_port, number_port;
static uint64_t round_number;
static bool expects_call;

/* What the victim has told of its two listeners, and of the latest trunk. */
static uint64_t doors[2], trunk_name;

static const uint8_t own_proof[PROOF_SIZE] = "the peer's proof";

static struct {
	const uint8_t *at, *end;
} script;

/* Zeros follow its end. */
static uint32_t next(unsigned bytes)
{
	uint32_t value = 0;

	while (bytes--)
		value = value << 8 | (script.at < script.end ? *script.at++ : 0);
	return value;
}

/* The peer's calls and answers. */

enum call_options {
	WITH_CRC = 1,
	TO_NUMBERS = 2,
	WRONG_PROOF = 4,
	WRONG_NAME = 8,
	KEEPS_PORT = 16,
	OTHER_TOKEN = 32
};

static struct lane_terms next_terms(const struct line *line, uint8_t options)
{
	struct lane_terms terms = {.port = options & KEEPS_PORT ? own_port : 0,
				   .token = 2 * round_number + !(options & OTHER_TOKEN),
				   .name = options & WRONG_NAME ? 1 : trunk_name};

	terms.word = (uint8_t)next(1);
	terms.flags = (uint8_t)next(1);
	terms.lane = next(1);
	terms.epoch = (uint32_t)(int8_t)next(1);
	terms.received = (terms.word == LANE_RESUME ? line->notices : 0) + (uint32_t)(int8_t)next(1);
	memcpy(terms.proof, own_proof, PROOF_SIZE);
	return terms;
}

static void make_call(unsigned index)
{
	struct line *line = &lines[index];
	uint8_t options = (uint8_t)next(1);
	struct lane_terms terms = next_terms(line, options);
	bool is_for_new_trunk = terms.word <= LANE_FRESH, to_numbers = options & TO_NUMBERS;

	terms.proof[terms.lane % PROOF_SIZE] ^= !is_for_new_trunk && options & WRONG_PROOF;

	struct lane_terms answer = call(line, connect_to(to_numbers ? number_port : listening_port),
					options & WITH_CRC, &terms);

	if (!is_for_new_trunk && options & (WRONG_PROOF | WRONG_NAME))
		REQUIRE(answer.word == LANE_UNKNOWN && !memcmp(answer.proof, pristine, PROOF_SIZE));
	line->notices = terms.received;
	line->may_go_unread = terms.word == LANE_STRAND;
	if (answer.word != LANE_WELCOME)
		reset(line);
	if (answer.word == LANE_WELCOME && is_for_new_trunk)
		trunk_name = answer.name;
	if (answer.door)
		doors[to_numbers] = answer.door;
}

/* Whether a call comes in time changes only what is covered. */
static int accept_call(void)
{
	poll(&(struct pollfd){own_listener, POLLIN, 0}, 1, expects_call ? CALL_MS : 0);
	expects_call = false;
	return accept4(own_listener, NULL, NULL, SOCK_CLOEXEC);
}

static void answer_call(unsigned index)
{
	struct line *line = &lines[index];
	uint8_t options = (uint8_t)next(1);
	struct lane_terms answer = next_terms(line, options);
	int fd = accept_call();

	if (fd < 0)
		return;

	struct lane_terms terms = take_call(line, tune(fd), options & WITH_CRC);

	if (terms.word && terms.word <= LANE_FRESH)
		trunk_name = terms.name;
	answer.proof[0] ^= terms.word > LANE_FRESH && options & WRONG_PROOF;
	answer.door = 1;
	line->notices = terms.received;
	line->may_go_unread = terms.word == LANE_STRAND;
	send_terms(line, &answer);
	if (answer.word != LANE_WELCOME || terms.word == LANE_POKE)
		reset(line);
}

/* Its frames. */

enum frame_options {
	SPOIL_HEADER = 1,
	SPOIL_PAYLOAD = 2,
	HOLD = 4,
	LONG = 8,
	AT_NUMBERS = 16,
	ON_OPENED = 32,
	FAR = 64,
	PAD = 128
};
/* A wide header up to its channel. */
enum { GIVEN_HEADER = 44, LENGTH_AT = 20, IMMEDIATE_AT = 32 };

static void substitute_all(uint8_t *bytes, size_t size, const struct line *line)
{
	substitute_keys(bytes, size);
	substitute(bytes, size, "SINK", line->sink);
	substitute(bytes, size, "PEER", (uint32_t)own_port << 8 | 1);
	substitute(bytes, size, "QPNB", roi_qp_number(bystanders[0].qp));
	for (int i = 0; i < ENDS; i++)
		if (ends[i].qp)
			substitute(bytes, size, (char[]){'Q', 'P', 'N', '0' + i},
				   roi_qp_number(ends[i].qp));
}

static uint32_t next_channel(const struct line *line, uint8_t options)
{
	uint32_t number = next(1);

	if (options & ON_OPENED)
		return line->opened;
	return options & FAR ? ((uint32_t)FIRST_PROBE * 8 << number / 8 % 21) + number % 8 - 4 : number;
}

static void send_any_frame(unsigned index)
{
	struct line *line = &lines[index];
	uint8_t options = (uint8_t)next(1), bytes[WIDE_HEADER_SIZE + UINT8_MAX] = {0};
	uint32_t channel = next_channel(line, options), length = next(1);
	struct segment segment;

	for (size_t i = 0; i < GIVEN_HEADER + length; i++)
		bytes[i < GIVEN_HEADER ? i : i - GIVEN_HEADER + WIDE_HEADER_SIZE] = (uint8_t)next(1);
	substitute_all(bytes, WIDE_HEADER_SIZE + length, line);
	if (!memcmp(bytes + IMMEDIATE_AT, "DOOR", 4))
		put_be64(bytes + IMMEDIATE_AT, doors[(options & AT_NUMBERS) != 0]);
	put_be32(bytes + LENGTH_AT,
		 options & PAD ? get_be32(bytes + LENGTH_AT) % (options & LONG ? 1 << 18 : 1 << 16)
			       : length);
	wide_decode(bytes, false, &segment);
	segment.channel = channel;
	segment.length = get_be32(bytes + LENGTH_AT);
	compose(line, &segment, bytes + WIDE_HEADER_SIZE, length);
	if (options & SPOIL_HEADER)
		line->out[0] ^= 3;
	if (options & SPOIL_PAYLOAD)
		line->out[WIDE_HEADER_SIZE] ^= 1;
	expects_call |= !line->is_maker && segment.control == CONTROL_WIDTH;
	release(line, options & HOLD ? line->held_to * next(1) / 256 : line->held_to);
}

static void count_notices(unsigned index)
{
	struct segment count = control(0, CONTROL_ACK, 0);

	count.ack = lines[index].notices + (uint32_t)(int8_t)next(1);
	send_frame(&lines[index], count, pristine, 0);
}

static void wait_for_victim(unsigned index)
{
	/* A listener hears of a channel a step after the lane has. */
	catch_up(&lines[index]);
	catch_up(&lines[index]);
}

static void cut_line(unsigned index)
{
	if (next(1) & 1) {
		hang_up(&lines[index]);
		return;
	}
	expects_call |= lines[index].is_up && !lines[index].is_maker;
	reset(&lines[index]);
}

/* The program. */

static void take_completion(struct end *end, const roi_completion *completion)
{
	REQUIRE(completion->id < 32 && end->pending & 1U << completion->id);
	end->pending &= ~(1U << completion->id);
}

static void poll_end(unsigned index)
{
	struct end *end = &ends[index];
	roi_completion completion;
	uint32_t count;

	/* So many take the lease. */
	for (int i = 0; end->cq && i < 12; i++) {
		OK(roi_cq_poll(end->cq, &completion, 1, &count));
		if (count)
			take_completion(end, &completion);
	}
}

static void destroy_end(unsigned index)
{
	struct end *end = &ends[index];
	roi_completion completion;

	if (!end->cq)
		return;
	if (!(next(1) & 1)) {
		if (end->connection)
			(void)roi_connection_disconnect(end->connection);
		/* In ROI_QP_RESET it fails, and nothing is pending. */
		(void)roi_qp_modify(end->qp, &ROI_STRUCT(roi_qp_params, .state = ROI_QP_ERROR),
				    ROI_QP_SET_STATE);
		while (end->pending) {
			OK(roi_cq_wait(end->cq, PATIENCE_MS, &completion));
			take_completion(end, &completion);
		}
		poll_end(index);
	}
	if (end->connection)
		OK(roi_connection_destroy(end->connection));
	OK(roi_qp_destroy(end->qp));
	OK(roi_cq_destroy(end->cq));
	*end = (struct end){0};
}

/* NULL if it is in use. */
static struct end *create_end(unsigned index, roi_qp_type type)
{
	struct end *end = &ends[index];

	if (end->cq)
		return NULL;
	end->cq = create_cq();
	end->qp = create_qp(pd, end->cq, end->type = type);
	return end;
}

static roi_connection *next_request(void)
{
	roi_event event = {.size = sizeof event};

	while (roi_event_get(client, 0, &event) == ROI_OK) {
		REQUIRE(!event.connection || (event.connection != bystanders[0].connection &&
					      event.connection != bystanders[1].connection));
		if (event.code == ROI_CONNECT_REQUEST_EVENT)
			return event.connection;
	}
	return NULL;
}

enum manner { UNRELIABLE = 1, BARE = 2, REJECT = 4, CONFIRM = 8, ONLY_RTR = 16, DATAGRAMS = 32 };

static void answer_request(unsigned index)
{
	uint8_t manner = (uint8_t)next(1);
	roi_connection *request = next_request();
	struct end *end =
		request ? create_end(index, manner & UNRELIABLE ? ROI_QP_UC : ROI_QP_RC) : NULL;

	if (request && !end)
		OK(roi_connection_destroy(request));
	if (!end)
		return;
	end->connection = request;
	/* Either fails if the caller has gone. */
	if (manner & REJECT)
		(void)roi_connection_reject(request, "no", 2);
	else
		(void)roi_connection_accept(
			request, &ROI_STRUCT(roi_connect_params, .qp = manner & BARE ? NULL : end->qp));
}

static void dial_peer(unsigned index)
{
	uint8_t manner = (uint8_t)next(1);
	struct end *end = create_end(index, manner & UNRELIABLE ? ROI_QP_UC : ROI_QP_RC);
	struct sockaddr_in address = loopback(own_port);

	if (!end)
		return;
	OK(roi_connection_create(device,
				 &ROI_STRUCT(roi_connection_attr,
					     .flags = manner & CONFIRM ? ROI_CONNECTION_CONFIRM : 0),
				 &end->connection));
	OK(roi_connection_dial(end->connection, (struct sockaddr *)&address,
			       &ROI_STRUCT(roi_connect_params, .qp = manner & BARE ? NULL : end->qp)));
	expects_call = true;
}

static void connect_by_hand(unsigned index)
{
	uint8_t manner = (uint8_t)next(1);
	struct end *end = create_end(index, manner & DATAGRAMS	  ? ROI_QP_UD
					    : manner & UNRELIABLE ? ROI_QP_UC
								  : ROI_QP_RC);
	uint32_t if_reliable = manner & UNRELIABLE ? 0 : UINT32_MAX;
	roi_qp_params params = ROI_STRUCT(
		roi_qp_params, .state = ROI_QP_INIT, .access = REMOTE_RIGHTS, .path_mtu = 4096,
		.peer_qp_number = (uint32_t)own_port << 8 | 1, .read_depth = 4, .peer_read_depth = 4,
		.timeout = 14, .retry_count = 7, .rnr_retry = 7);

	if (end && end->type == ROI_QP_UD)
		OK(roi_qp_start_datagrams(end->qp, QKEY));
	if (!end || end->type == ROI_QP_UD)
		return;
	OK(roi_qp_modify(end->qp, &params,
			 ROI_QP_SET_STATE | ROI_QP_SET_ACCESS | ROI_QP_SET_PKEY_INDEX |
				 ROI_QP_SET_PORT));
	params.state = ROI_QP_RTR;
	OK(roi_qp_modify(
		end->qp, &params,
		ROI_QP_SET_STATE | ROI_QP_SET_ROUTE | ROI_QP_SET_PATH_MTU | ROI_QP_SET_PEER_QP_NUMBER |
			ROI_QP_SET_RECEIVE_PSN |
			(if_reliable & (ROI_QP_SET_PEER_READ_DEPTH | ROI_QP_SET_MIN_RNR_TIMER))));
	expects_call = true;
	params.state = ROI_QP_RTS;
	/* A peer that was waiting may have put it in error already. */
	if (!(manner & ONLY_RTR))
		(void)roi_qp_modify(
			end->qp, &params,
			ROI_QP_SET_STATE | ROI_QP_SET_SEND_PSN |
				(if_reliable & (ROI_QP_SET_READ_DEPTH | ROI_QP_SET_TIMEOUT |
						ROI_QP_SET_RETRY_COUNT | ROI_QP_SET_RNR_RETRY)));
}

/* A post that the queue pair's state, type or depth refuses is not counted. */
static void post(unsigned index)
{
	static const uint32_t lengths[] = {0, 8, 100, 20000};
	struct end *end = &ends[index];
	uint8_t choice = (uint8_t)next(1);
	uint32_t length = lengths[choice & 3], opcode = (choice >> 2) % (ROI_OP_FETCH_ADD + 2);
	roi_sge sge = {REGION_IOVA + REGION_SIZE - length, length, roi_mr_local_key(regions[OPEN])};
	roi_send send = {.id = end->posted,
			 .opcode = opcode,
			 .flags = ROI_SEND_SIGNALED,
			 .sge = &sge,
			 .sge_count = 1,
			 .remote_key = 0x100};

	if (!end->qp || end->posted == 32 || (end->type == ROI_QP_UD && opcode <= ROI_OP_FETCH_ADD))
		return;
	if ((opcode <= ROI_OP_FETCH_ADD
		     ? roi_post_send(end->qp, &send, 1, NULL)
		     : roi_post_receive(end->qp, &(roi_receive){end->posted, &sge, 1, 0}, 1, NULL)) ==
	    ROI_OK)
		end->pending |= 1U << end->posted++;
}

/* A connection of the program's own, in the other protection domain. */

static void connect_bystanders(void)
{
	struct sockaddr_in address = loopback(listening_port);
	roi_event event = {.size = sizeof event};

	for (int i = 0; i < 2; i++) {
		bystanders[i].cq = create_cq();
		bystanders[i].qp = create_qp(foreign_pd, bystanders[i].cq, ROI_QP_RC);
	}
	OK(roi_connection_create(device, NULL, &bystanders[0].connection));
	OK(roi_connection_dial(bystanders[0].connection, (struct sockaddr *)&address,
			       &ROI_STRUCT(roi_connect_params, .qp = bystanders[0].qp)));
	OK(roi_event_get(client, PATIENCE_MS, &event));
	bystanders[1].connection = event.connection;
	OK(roi_connection_accept(event.connection,
				 &ROI_STRUCT(roi_connect_params, .qp = bystanders[1].qp)));
	for (int connected = 0; connected < 2; connected += event.code == ROI_CONNECTED_EVENT)
		OK(roi_event_get(client, PATIENCE_MS, &event));
	for (int i = 0; i < 2; i++)
		OK(roi_post_receive(bystanders[i].qp, &(roi_receive){0}, 1, NULL));
}

static void expect_bystanders_unharmed(void)
{
	struct end *from = &bystanders[round_number & 1], *to = &bystanders[~round_number & 1];
	roi_send send = {.flags = ROI_SEND_SIGNALED | ROI_SEND_IMMEDIATE,
			 .immediate = (uint32_t)round_number};
	roi_completion completion;

	OK(roi_post_send(from->qp, &send, 1, NULL));
	OK(roi_cq_wait(to->cq, PATIENCE_MS, &completion));
	REQUIRE(completion.status == ROI_WC_OK && completion.immediate == send.immediate);
	OK(roi_post_receive(to->qp, &(roi_receive){0}, 1, NULL));
	OK(roi_cq_wait(from->cq, PATIENCE_MS, &completion));
	REQUIRE(completion.status == ROI_WC_OK && completion.opcode == ROI_OP_SEND);
}

static void set_up(void)
{
	struct sockaddr_in address = loopback(0);

	setenv("ROI_FAILOVER", "off", 1);
	set_up_victim();
	own_listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	REQUIRE(bind(own_listener, (struct sockaddr *)&address, sizeof address) == 0);
	REQUIRE(listen(own_listener, SOMAXCONN) == 0);
	REQUIRE(getsockname(own_listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}) ==
		0);
	own_port = ntohs(address.sin_port);
	connect_bystanders();

	/* It keeps the listener behind queue pair numbers from one input to the next. */
	roi_qp *lasting = create_qp(pd, create_cq(), ROI_QP_UD);

	OK(roi_qp_start_datagrams(lasting, QKEY));
	number_port = (uint16_t)(roi_qp_number(lasting) >> 8);
}

static void clear_up(void)
{
	script.at = script.end;
	for (unsigned i = 0; i < LINES; i++) {
		if (lines[i].held_from == lines[i].held_to)
			catch_up(&lines[i]);
		hang_up(&lines[i]);
		lines[i].notices = lines[i].opened = lines[i].sink = 0;
	}
	for (unsigned i = 0; i < ENDS; i++)
		destroy_end(i);
	for (roi_connection *request; (request = next_request());)
		OK(roi_connection_destroy(request));
	/* This answer ends a lane that is being sought. */
	for (int fd; (fd = accept_call()) >= 0; reset(lines)) {
		struct lane_terms unknown = {.word = LANE_UNKNOWN};

		memcpy(unknown.proof, own_proof, PROOF_SIZE);
		take_call(lines, tune(fd), false);
		send_terms(lines, &unknown);
	}
	trunk_name = 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static void (*const moves[])(unsigned index) = {
		make_call,	 answer_call, send_any_frame, count_notices,
		wait_for_victim, cut_line,    answer_request, dial_peer,
		connect_by_hand, post,	      poll_end,	      destroy_end,
	};

	if (!client)
		set_up();
	round_number++;
	knows_secret = size && memmem(data, size, secret, 4);
	script.at = data;
	script.end = data + size;
	for (int i = 0; i < MOST_MOVES && script.at < script.end; i++) {
		uint32_t move = next(1);

		moves[(move >> 2) % (sizeof moves / sizeof moves[0])](move & 3);
	}
	clear_up();
	expect_bystanders_unharmed();
	expect_memory_intact();
	return 0;
}
