/* The link that runs MPA (RFC 5044) on a byte stream.
 *
 * Frames are standard FPDUs until each roi end has sent its hello. From then on they are wide frames,
 * and the link is the carrier of a lane. */
#pragma once

#include "link/shm/shm.h"
#include "link/startup.h"
#include "stream/stream.h"
#include "wire/fpdu.h"

/* Between hosts a frame is the unit of striping. Within one, the longer gains about 15%. */
enum { STRIPED_FRAME = 256 * 1024, LONGEST_FRAME = 1024 * 1024 };

/* What only start-up needs. */
struct mpa_startup {
	struct startup common;
	bool loop;
	bool fell_back;	  /* a more ambitious Request was closed unanswered */
	uint8_t revision; /* of our Request */
	struct stream_route route;
	bool is_invited; /* to shared memory, by `shm_option` */
	uint8_t shm_option[SHM_OPTION_SIZE];
	struct shm_invitation *invitation;
	struct link *successor; /* the link that takes over from this one */
	/* The peer's frame. It is kept out of the input buffer, so that a slow stranger costs little.
	 */
	struct mpa_frame frame;
	uint16_t frame_length;
	uint8_t frame_bytes[MPA_MAX_FRAME];
};

enum input_state {
	INPUT_SILENT, /* no FPDU has come yet */
	INPUT_OPEN,
	INPUT_ENDED, /* by the peer, by a fault, or to close */
};

enum output_state {
	OUTPUT_OPEN,
	OUTPUT_FENCED, /* a responder waits for the initiator's first FPDU */
	OUTPUT_BROKEN,
};

struct mpa_input {
	uint8_t *bytes; /* borrowed while it holds some, or an arrival points into it */
	uint32_t start, end;
	uint32_t needed; /* with fewer bytes than this in the buffer, nothing can be done */
	/* Of a wide frame that is being placed. */
	uint32_t payload_left, crc;
	bool trailer_due;
	uint8_t header[DDP_UNTAGGED_HEADER];

	uint8_t narrow_reads; /* so many more look only a little ahead, as large frames are about */
	bool drained;	      /* the last read fell short */
	bool rtr_response_due;
	uint8_t state; /* enum input_state */
	struct fpdu_flow flow;
};

struct mpa_output {
	uint8_t *bytes; /* only while it holds some; borrowed, unless `capacity` is larger */
	uint32_t start, end, capacity;
	uint32_t unsampled; /* bytes written since it last looked for a backlog */
	uint8_t *spare;	    /* of SPARE_SIZE, kept while long frames keep being cut short */

	bool in_batch; /* something has been sent since the last flush */
	bool blocked;  /* the stream was full */
	bool refused;  /* a segment has found no room since the owner last woke */
	uint8_t state; /* enum output_state */

	/* Of standard frames. */
	uint8_t open_messages; /* a bit each for a tagged and an untagged one that is partly sent */
	uint8_t cuts;	       /* messages cut, to tell when to ask for `segment_size` again */
	uint32_t segment_size;
	uint32_t
		segment_fill; /* how much of the transport's segment the last frames queued will fill */
	uint32_t run_left;    /* bytes from `start` that go in one write */
	struct fpdu_flow flow, run_flow; /* at `end`, and after the run */
};

struct mpa_link {
	struct link link;
	struct link_notes notes;
	struct stream *stream; /* NULL between attempts to dial */
	struct mpa_input in;
	struct mpa_output out;
	bool wide;
	uint8_t probes; /* how many empty Writes are still to go to a silent responder */
	uint64_t timer; /* for a redial, the end of a fence, a probe, or polling for the close; or 0 */
	struct startup *startup; /* NULL once ready */
};

static inline struct mpa_link *mpa_of(struct link *link)
{
	return CONTAINER_OF(link, struct mpa_link, link);
}

static inline struct mpa_startup *mpa_startup_of(const struct mpa_link *mpa)
{
	return CONTAINER_OF(mpa->startup, struct mpa_startup, common);
}

/* mpa.c */

/* These take over the stream, also when they return NULL for want of memory. `offer` is copied. */
struct link *mpa_initiate(struct stream *stream, const struct stream_route *route, bool plain_ddp,
			  const struct link_offer *offer, uint64_t patience_ns);
struct link *mpa_respond(struct stream *stream, roi_zone zone, bool plain_ddp);

void mpa_set_stream(struct mpa_link *mpa, struct stream *stream);
void mpa_drop_stream(struct mpa_link *mpa, bool discard);

void mpa_set_input(struct mpa_link *mpa, enum input_state state);
void mpa_set_output(struct mpa_link *mpa, enum output_state state);

/* Tells the owner what to wait for. */
void mpa_publish(struct mpa_link *mpa);

/* Records why the link has failed. */
void mpa_fail(struct mpa_link *mpa, roi_status status, enum term_code term, const char *format, ...)
	PRINTF_LIKE(4) COLD;
void mpa_fail_by_stream(struct mpa_link *mpa) COLD;

/* Ends start-up, and starts what is due toward a standard peer. */
void mpa_become_ready(struct mpa_link *mpa);

/* The peer's first FPDU has come. */
void mpa_take_first_fpdu(struct mpa_link *mpa);

/* start.c */

enum link_step mpa_handshake(struct link **link);

enum frame_state { FRAME_WHOLE, FRAME_PENDING, FRAME_CUT_OFF, FRAME_BAD };

/* Reads the peer's start-up frame, and no further. With FRAME_BAD, start-up has failed. */
enum frame_state mpa_read_frame(struct mpa_link *mpa, enum mpa_kind kind);
void mpa_abandon_cut_off(struct mpa_link *mpa, const char *when);
bool mpa_wants_crc(const struct stream *stream);
void mpa_set_framing(struct mpa_link *mpa, uint8_t our_flags, uint8_t peer_flags);

/* respond.c */

void mpa_await_request(struct mpa_link *mpa);
void mpa_watch_requester(struct mpa_link *mpa);
void mpa_await_rtr(struct mpa_link *mpa);
void mpa_answer(struct link *link, const struct link_offer *offer, bool accept);

/* hello.c. Each of these may change the phase. */

/* Fails start-up if the link setting demands shared memory, and that is out of the question. */
bool mpa_misses_shm(struct mpa_link *mpa, bool extended);
void mpa_send_first_hello(struct mpa_link *mpa);
void mpa_await_hello(struct mpa_link *mpa);
void mpa_answer_hello(struct mpa_link *mpa, bool accept);

/* receive.c */

enum link_result mpa_receive(struct link *link, struct arrival *arrival);
enum link_result mpa_place(struct link *link, const struct iovec *iov, int count, size_t *placed);
bool mpa_has_input(const struct mpa_link *mpa);

/* LINK_DONE once the buffer holds a byte. */
enum link_result mpa_await_input(struct mpa_link *mpa);

/* Drops input. LINK_DONE when no more can come. */
enum link_result mpa_discard_input(struct mpa_link *mpa);
void mpa_free_input(struct mpa_input *in);

/* send.c */

enum link_result mpa_send(struct link *link, struct segment *segment, const struct iovec *iov,
			  int count, unsigned flags);
enum link_result mpa_flush(struct link *link);

/* Queues a start-up frame, which must be the first output. */
void mpa_queue_frame(struct mpa_link *mpa, enum mpa_kind kind, const struct mpa_frame *frame);

/* Queues a whole message of the link's own. A failure shows at the next flush. */
void mpa_queue_message(struct link *link, const struct segment *segment, const struct iovec *payload);
void mpa_free_output(struct mpa_output *out);
void mpa_free_spare(struct mpa_output *out);
