/* The hostile peer's end of a lane's connection. It frames what it is told to, and reads all that
 * comes. */
#ifndef ROI_TESTS_LINE_H
#define ROI_TESTS_LINE_H

#include "victim.h"

#include "wire/bytes.h"
#include "wire/ddp.h"
#include "wire/fpdu.h"
#include "wire/hello.h"
#include "wire/mpa.h"
#include "wire/rdmap.h"
#include "wire/trunk.h"
#include "wire/wide.h"

enum { LONGEST_FRAME = WIDE_HEADER_SIZE + WIDE_MAX_PAYLOAD + CRC32C_SIZE };
/* Channels from here up are for `catch_up`. */
enum { FIRST_PROBE = 256, PROBES = 256 };

struct line {
	bool is_up, is_maker, crc;
	bool may_go_unread; /* it is a strand, or has sent the victim to one */
	int fd;
	size_t held_from, held_to; /* the rest of a frame in `out`, which waits */
	/* What the victim has said. */
	uint32_t notices, closed, opened, sink;
	uint8_t out[LONGEST_FRAME];
};

static void reset(struct line *line)
{
	if (line->is_up)
		close(line->fd);
	line->is_up = false;
	line->held_from = line->held_to = 0;
}

/* The victim never leaves a frame half sent. */
static bool read_all(struct line *line, uint8_t *bytes, size_t length)
{
	while (line->is_up && length) {
		REQUIRE(poll(&(struct pollfd){line->fd, POLLIN, 0}, 1, PATIENCE_MS) == 1);

		ssize_t got = recv(line->fd, bytes, length, 0);

		if (got <= 0)
			reset(line);
		bytes += got > 0 ? got : 0;
		length -= got > 0 ? (size_t)got : 0;
	}
	return line->is_up;
}

/* Whether the input has the secret itself, so that the victim may repeat it. */
static bool knows_secret;

static void read_frame(struct line *line)
{
	static uint8_t bytes[LONGEST_FRAME];
	struct segment segment;

	if (!read_all(line, bytes, WIDE_HEADER_SIZE))
		return;
	REQUIRE(wide_decode(bytes, line->crc, &segment) == TERM_NONE);
	if (!read_all(line, bytes, segment.length + wide_trailer_size(segment.length, line->crc)))
		return;
	REQUIRE(knows_secret || !memmem(bytes, segment.length, secret, sizeof secret));
	line->notices += (segment.flags & SEGMENT_NOTICE) != 0;
	if (segment.flags & SEGMENT_TAGGED)
		return;
	if (segment.queue == QUEUE_READ && segment.length == RDMAP_READ_REQUEST_SIZE)
		line->sink = get_be32(bytes);
	if (segment.queue == QUEUE_CONTROL && segment.control == CONTROL_CLOSE)
		line->closed = segment.channel;
	if (segment.queue == QUEUE_CONTROL && segment.control == CONTROL_OPEN)
		line->opened = segment.channel;
}

/* It reads only while there is no room, and so never during start-up. */
static void write_all(struct line *line, const uint8_t *bytes, size_t length)
{
	while (line->is_up && length) {
		struct pollfd ready = {line->fd, POLLIN | POLLOUT, 0};
		ssize_t sent = send(line->fd, bytes, length, MSG_NOSIGNAL | MSG_DONTWAIT);

		if (sent >= 0) {
			bytes += sent;
			length -= (size_t)sent;
		} else if (errno != EAGAIN || line->may_go_unread) {
			reset(line);
		} else {
			REQUIRE(poll(&ready, 1, PATIENCE_MS) == 1);
			if (ready.revents & POLLIN)
				read_frame(line);
		}
	}
}

/* Sends `line->out` up to here. */
static void release(struct line *line, size_t to)
{
	size_t from = line->held_from;

	line->held_from = to;
	write_all(line, line->out + from, to - from);
}

/* Makes a frame, of which nothing is sent yet. The payload is padded with zeros. */
static void compose(struct line *line, const struct segment *segment, const uint8_t *start,
		    size_t length)
{
	uint8_t *payload = line->out + WIDE_HEADER_SIZE;

	release(line, line->held_to);
	line->may_go_unread |= segment->control == CONTROL_MARK;
	wide_encode(line->out, segment, line->crc);
	memset(payload, 0, segment->length);
	memcpy(payload, start, length < segment->length ? length : segment->length);
	crc32c_put(payload + segment->length, crc32c_add(CRC32C_START, payload, segment->length));
	line->held_from = 0;
	line->held_to =
		WIDE_HEADER_SIZE + segment->length + wide_trailer_size(segment->length, line->crc);
}

static struct segment control(uint32_t channel, enum control_message message, uint8_t flags)
{
	return (struct segment){.ulp = RDMAP_VERSION_1 | RDMAP_EXTENSION,
				.flags = SEGMENT_LAST | flags,
				.queue = QUEUE_CONTROL,
				.control = (uint8_t)message,
				.channel = channel};
}

static void send_frame(struct line *line, struct segment segment, const uint8_t *payload, size_t length)
{
	segment.length = (uint32_t)length;
	compose(line, &segment, payload, length);
	release(line, line->held_to);
}

/* Opens a channel at a door that does not exist. Whatever came before, the victim must turn that down
 * or end the connection. */
static void catch_up(struct line *line)
{
	static unsigned probes;
	uint32_t channel = FIRST_PROBE + 2 * (probes++ % PROBES) + !line->is_maker;
	struct segment open = control(channel, CONTROL_OPEN, SEGMENT_NOTICE);
	uint8_t hello[HELLO_MAX_SIZE];

	/* Nothing can prove it then, and a pause changes only what is covered. */
	if (line->is_up && line->may_go_unread) {
		poll(NULL, 0, 1);
		return;
	}
	open.immediate = UINT64_MAX;
	line->closed = 0;
	send_frame(line, open, hello, hello_encode(hello, &(struct hello){.version = HELLO_VERSION}));
	while (line->is_up && line->closed != channel)
		read_frame(line);
	send_frame(line, control(channel, CONTROL_CLOSE, SEGMENT_NOTICE), hello, 0);
}

static void hang_up(struct line *line)
{
	if (line->is_up)
		shutdown(line->fd, SHUT_WR);
	while (line->is_up && !line->may_go_unread)
		read_frame(line);
	reset(line);
}

/* Start-up. */

static void send_fpdu(struct line *line, const struct segment *segment, const uint8_t *payload)
{
	size_t header = ddp_encode(line->out + FPDU_ULPDU_AT, segment);

	memcpy(line->out + FPDU_ULPDU_AT + header, payload, segment->length);
	write_all(
		line, line->out,
		fpdu_seal(&(struct fpdu_flow){.crc = line->crc}, line->out, header + segment->length));
}

static void send_terms(struct line *line, const struct lane_terms *terms)
{
	uint8_t option[LANE_TERMS_SIZE], body[HELLO_MAX_SIZE];
	struct segment segment = control(0, CONTROL_HELLO, 0);

	lane_terms_encode(option, terms);
	segment.msn = 1;
	segment.length = (uint32_t)hello_encode(
		body, &(struct hello){.version = HELLO_VERSION, .lane = {option, sizeof option}});
	send_fpdu(line, &segment, body);
}

/* The length of its ULPDU, which is left in `line->out`; or 0. */
static size_t read_fpdu(struct line *line)
{
	if (!read_all(line, line->out, FPDU_ULPDU_AT))
		return 0;

	size_t length = get_be16(line->out), size = fpdu_size(&(struct fpdu_flow){0}, length);

	return read_all(line, line->out + FPDU_ULPDU_AT, size - FPDU_ULPDU_AT) ? length : 0;
}

/* With a word of 0 if there are none. */
static struct lane_terms read_terms(struct line *line)
{
	size_t length = read_fpdu(line);
	struct lane_terms terms = {0};
	struct hello hello;

	if (length > DDP_UNTAGGED_HEADER &&
	    hello_decode(line->out + FPDU_ULPDU_AT + DDP_UNTAGGED_HEADER, length - DDP_UNTAGGED_HEADER,
			 &hello))
		REQUIRE(lane_terms_decode(hello.lane.bytes, hello.lane.length, &terms));
	return terms;
}

static void send_start_up(struct line *line, enum mpa_kind kind)
{
	struct mpa_frame frame = {.flags = MPA_ENHANCED | MPA_ROI_TRUNKS | (line->crc ? MPA_CRC : 0) |
					   (kind == MPA_REQUEST ? MPA_ROI_OFFER : MPA_ROI_CONSENT),
				  .revision = 2,
				  .peer_to_peer = true,
				  .rtr = RTR_WRITE};

	write_all(line, line->out, mpa_encode(line->out, kind, &frame));
}

static void read_start_up(struct line *line)
{
	if (read_all(line, line->out, MPA_HEADER_SIZE))
		read_all(line, line->out, get_be16(line->out + MPA_HEADER_SIZE - 2));
}

static void begin(struct line *line, int fd, bool is_maker, bool crc)
{
	reset(line);
	line->is_up = true;
	line->fd = fd;
	line->is_maker = is_maker;
	line->crc = crc;
	line->may_go_unread = false;
}

/* Gives the answer. */
static struct lane_terms call(struct line *line, int fd, bool crc, const struct lane_terms *terms)
{
	static const struct segment empty_write = {.ulp = RDMAP_VERSION_1 | RDMAP_WRITE,
						   .flags = SEGMENT_TAGGED | SEGMENT_LAST};

	begin(line, fd, true, crc);
	send_start_up(line, MPA_REQUEST);
	read_start_up(line);
	send_fpdu(line, &empty_write, secret);
	send_terms(line, terms);
	return read_terms(line);
}

/* Gives the caller's terms, which are still to be answered. */
static struct lane_terms take_call(struct line *line, int fd, bool crc)
{
	begin(line, fd, false, crc);
	read_start_up(line);
	send_start_up(line, MPA_REPLY);
	read_fpdu(line);
	return read_terms(line);
}

#endif
