#include "link/mpa/mpa.h"

#include "base/log.h"
#include "base/random.h"
#include "base/settings.h"
#include "link/shm/shm.h"
#include "link/startup.h"
#include "stream/resume.h"
#include "wire/hello.h"

#include <stdio.h>
#include <string.h>

/* The responder's shm option is one of these bytes. The reason follows the first. */
enum { SHM_DECLINED = 0, SHM_TAKEN = 1 };

struct peer_text {
	char text[CAUSE_SIZE];
};

static struct peer_text escape(const uint8_t *bytes, size_t length)
{
	char raw[CAUSE_SIZE] = {0};
	struct peer_text escaped;

	memcpy(raw, bytes, MIN(length, sizeof raw - 1));
	log_escape(escaped.text, sizeof escaped.text, raw);
	return escaped;
}

static void abandon_broken(struct mpa_link *mpa)
{
	const struct link_failure *failure = &mpa->link.failure;

	mpa_abandon(mpa, failure->status ? failure->status : ROI_CONNECTION_LOST, failure->term,
		    "during start-up with %s, %s", address_text(&mpa->link.peer).text, failure->cause);
}

/* False if there is nothing yet, or if start-up has failed. */
static bool receive_greeting(struct mpa_link *mpa, struct arrival *arrival)
{
	enum link_result result = mpa_receive(&mpa->link, arrival);

	if (result == LINK_BROKEN)
		abandon_broken(mpa);
	if (result != LINK_DONE)
		return false;

	const char *cause = startup_termination(arrival);

	if (cause)
		mpa_abandon(mpa, ROI_CONNECTION_LOST, TERM_NONE, "%s ended the start-up: %s",
			    address_text(&mpa->link.peer).text, cause);
	return !cause;
}

/* A greeting's bytes are done with, and an idle link holds no buffer. */
static void release_greeting(struct mpa_link *mpa)
{
	if (mpa->in.start == mpa->in.end)
		mpa_free_input(&mpa->in);
}

/* Ready-to-receive messages. */

void mpa_queue_empty_write(struct mpa_link *mpa)
{
	mpa_queue_message(mpa, (struct segment){.flags = SEGMENT_TAGGED, .stag = IDLE_STAG},
			  RDMAP_WRITE, NULL);
}

static void queue_empty_read(struct mpa_link *mpa)
{
	struct read_request request = {.sink_stag = IDLE_STAG, .source_stag = IDLE_STAG};
	uint8_t body[RDMAP_READ_REQUEST_SIZE];

	read_request_encode(body, &request);
	mpa_queue_message(mpa, (struct segment){.queue = QUEUE_READ, .msn = 1, .length = sizeof body},
			  RDMAP_READ_REQUEST, body);
	mpa->link.msns_sent[QUEUE_READ] = 1;
	mpa->in.rtr_response_due = true;
}

static void queue_rtr(struct mpa_link *mpa, uint8_t forms)
{
	if (forms & RTR_WRITE) {
		mpa_queue_empty_write(mpa);
	} else if (forms & RTR_READ) {
		queue_empty_read(mpa);
	} else if (forms & RTR_SEND) {
		mpa_queue_message(mpa, (struct segment){.queue = QUEUE_SEND, .msn = 1}, RDMAP_SEND,
				  NULL);
		mpa->link.msns_sent[QUEUE_SEND] = 1;
	}
}

static bool take_rtr(struct mpa_link *mpa, const struct arrival *arrival)
{
	struct read_request request = {0};
	uint8_t form = startup_rtr_form(arrival, &request) & mpa->startup->rtr;

	if (form == RTR_READ)
		mpa_queue_message(mpa,
				  (struct segment){.flags = SEGMENT_TAGGED,
						   .stag = request.sink_stag,
						   .tagged_offset = request.sink_offset},
				  RDMAP_READ_RESPONSE, NULL);
	mpa->link.msns_received[QUEUE_READ] = form == RTR_READ;
	mpa->link.msns_received[QUEUE_SEND] = form == RTR_SEND;
	return form != 0;
}

void mpa_await_rtr(struct mpa_link *mpa)
{
	struct arrival arrival;

	if (!receive_greeting(mpa, &arrival))
		return;
	if (take_rtr(mpa, &arrival))
		mpa->phase = mpa->link.extended ? PHASE_HELLO : PHASE_FLUSH;
	else
		mpa_abandon(mpa, ROI_PROTOCOL_ERROR, TERM_MPA_NO_RTR,
			    "%s did not open with the agreed ready-to-receive message",
			    address_text(&mpa->link.peer).text);
	release_greeting(mpa);
}

/* Our Read counts against the peer's depth until the peer has acted on it, which any byte shows. */
void mpa_await_rtr_response(struct mpa_link *mpa)
{
	enum link_result result = mpa_await_input(mpa);

	if (result == LINK_BROKEN)
		abandon_broken(mpa);
	else if (result == LINK_DONE)
		mpa->phase = PHASE_FLUSH;
}

/* Hellos. */

/* The initiator offers whenever it is asked to, and the responder agrees or says nothing. */
static struct hello_value offer_resuming(struct mpa_startup *startup, uint8_t *option)
{
	struct resume_terms *terms = &startup->offer.resume;

	if (!terms->port || startup->successor || (!startup->initiator && !startup->peer_resume.port))
		return (struct hello_value){0};
	random_fill(terms->id, sizeof terms->id);
	random_fill(terms->proof, sizeof terms->proof);
	return (struct hello_value){option, resume_terms_encode(option, terms)};
}

void mpa_start_resuming(struct mpa_link *mpa)
{
	const struct mpa_startup *startup = mpa->startup;
	struct mpa_input *in = &mpa->in;
	struct resume_agreement agreement = {startup->offer.resume, startup->peer_resume,
					     startup->initiator, startup->route.zone,
					     startup->route.traffic_class};

	if (startup->successor || !agreement.peer.port) {
		if (!startup->successor && startup->offer.resume.port && !startup->loop)
			log_warn("the connection with %s will not survive a lost path: %s",
				 address_text(&mpa->link.peer).text,
				 mpa->link.extended ? "the peer has not asked for failover"
						    : "standard iWARP has no failover");
		return;
	}

	struct stream *stream = resume_wrap(
		mpa->stream, &agreement, in->bytes ? in->bytes + in->start : NULL, in->end - in->start);

	if (!stream) {
		mpa_abandon(mpa, ROI_NO_RESOURCES, TERM_NONE, "out of memory for failover");
		return;
	}
	mpa_free_input(in);
	in->drained = false;
	mpa->stream = stream;
	mpa->link.peer_identity = stream->peer_identity;
	mpa->link.resumable = true;
}

static void queue_hello(struct mpa_link *mpa, struct hello hello)
{
	uint8_t body[HELLO_MAX_SIZE], resume[RESUME_MAX_OPTION];
	struct segment segment = {.queue = QUEUE_CONTROL, .msn = 1};

	hello.version = HELLO_VERSION;
	hello.resume = offer_resuming(mpa->startup, resume);
	hello.rnr_retry = MIN(mpa->startup->offer.rnr_retry, HELLO_RNR_FOREVER);
	hello.pkey = mpa->startup->offer.pkey;
	segment.length = (uint32_t)hello_encode(body, &hello);
	/* A hello is one FPDU, even where the transport's segments are tiny. */
	mpa->out.segment_size = MAX(mpa->out.segment_size, 2 * HELLO_MAX_SIZE);
	mpa_queue_message(mpa, segment, RDMAP_EXTENSION, body);
}

static struct hello_value text_value(const char *text)
{
	return (struct hello_value){(const uint8_t *)text, strnlen(text, HELLO_MAX_VALUE)};
}

static void abandon_without_shm(struct mpa_link *mpa, const char *reason)
{
	mpa->link.failure.accepted = false;
	mpa_abandon(mpa, ROI_NOT_SUPPORTED, TERM_NONE, "cannot use the shm link with %s: %s",
		    address_text(&mpa->link.peer).text, reason);
}

/* Ends start-up if the link setting does not allow staying on the stream, and tells the peer. */
static bool insists_on_shm(struct mpa_link *mpa, const char *reason)
{
	char refusal[HELLO_MAX_VALUE + 1];

	if (settings()->link != LINK_SHM)
		return false;
	snprintf(refusal, sizeof refusal, "it may use only the shm link, and says: %s", reason);
	queue_hello(mpa, (struct hello){.refusal = text_value(refusal)});
	abandon_without_shm(mpa, reason);
	return true;
}

static bool may_use_shm(const struct mpa_link *mpa)
{
	return mpa->stream->within_host &&
	       (settings()->link == LINK_AUTO || settings()->link == LINK_SHM);
}

static void send_first_hello(struct mpa_link *mpa)
{
	struct mpa_startup *startup = mpa->startup;
	uint8_t option[SHM_OPTION_SIZE];
	struct hello hello = {0};

	if (may_use_shm(mpa)) {
		if (shm_invite(startup->route.zone, option, &startup->invitation) == ROI_OK)
			hello.shm = (struct hello_value){option, sizeof option};
		else if (insists_on_shm(mpa, error_message()))
			return;
		else
			log_info("staying on TCP: %s", error_message());
	}
	queue_hello(mpa, hello);
	mpa->phase = PHASE_HELLO;
}

void mpa_greet(struct mpa_link *mpa, uint8_t rtr)
{
	queue_rtr(mpa, rtr);
	if (mpa->link.extended)
		send_first_hello(mpa);
	else
		mpa->phase = mpa->in.rtr_response_due ? PHASE_RTR_RESPONSE : PHASE_FLUSH;
}

/* NULL if the invitation was taken up, or else the reason. */
static const char *take_up_shm(struct mpa_link *mpa, struct hello_value option)
{
	struct mpa_startup *startup = mpa->startup;

	if (!option.bytes)
		return "the peer did not offer it";
	if (!may_use_shm(mpa))
		return "the listening end is set to another link, or is on another host";
	if (shm_take_up(startup->route.zone, option.bytes, option.length, &startup->successor) ==
	    ROI_OK)
		return NULL;
	startup->successor = NULL;
	log_info("staying on TCP: %s", error_message());
	return error_message();
}

static void answer_hello(struct mpa_link *mpa, const struct hello *theirs)
{
	const char *reason = take_up_shm(mpa, theirs->shm);
	uint8_t option[HELLO_MAX_VALUE] = {reason ? SHM_DECLINED : SHM_TAKEN};
	size_t length = reason ? strnlen(reason, sizeof option - 1) : 0;

	if (reason && insists_on_shm(mpa, reason))
		return;
	if (reason)
		memcpy(option + 1, reason, length);
	queue_hello(mpa, (struct hello){.shm = {theirs->shm.bytes ? option : NULL, 1 + length}});
	mpa->phase = PHASE_FLUSH;
}

static void take_last_hello(struct mpa_link *mpa, const struct hello *theirs)
{
	struct mpa_startup *startup = mpa->startup;
	struct shm_invitation *invitation = startup->invitation;
	struct hello_value option = theirs->shm;

	mpa->phase = PHASE_FLUSH;
	if (invitation && option.length && option.bytes[0] == SHM_TAKEN) {
		startup->invitation = NULL;
		if (shm_complete(invitation, &startup->successor) == ROI_OK)
			return;
		startup->successor = NULL;
		abandon_without_shm(mpa, error_message());
	} else if (settings()->link == LINK_SHM) {
		abandon_without_shm(mpa, option.length
						 ? escape(option.bytes + 1, option.length - 1).text
						 : "the peer does not know it");
	}
}

static void take_hello(struct mpa_link *mpa, const struct hello *hello)
{
	struct mpa_startup *startup = mpa->startup;

	mpa->link.peer_offer.rnr_retry = hello->rnr_retry;
	mpa->link.peer_offer.pkey = hello->pkey;
	if (startup->offer.resume.port && hello->resume.bytes)
		resume_terms_decode(hello->resume.bytes, hello->resume.length, &startup->peer_resume);
	if (hello->refusal.bytes) {
		mpa->link.failure.accepted = false;
		mpa_abandon(mpa, ROI_NOT_SUPPORTED, TERM_NONE, "%s cannot go on: %s",
			    address_text(&mpa->link.peer).text,
			    escape(hello->refusal.bytes, hello->refusal.length).text);
	} else if (mpa->startup->initiator) {
		take_last_hello(mpa, hello);
	} else {
		answer_hello(mpa, hello);
	}
}

void mpa_await_hello(struct mpa_link *mpa)
{
	struct arrival arrival;
	struct hello hello;

	if (!receive_greeting(mpa, &arrival))
		return;
	/* The responder names a version that both ends know. */
	if (startup_is_first_on(&arrival.segment, QUEUE_CONTROL, RDMAP_EXTENSION) &&
	    hello_decode(arrival.payload, arrival.segment.length, &hello) &&
	    (!mpa->startup->initiator || hello.version <= HELLO_VERSION))
		take_hello(mpa, &hello);
	else
		mpa_abandon(mpa, ROI_PROTOCOL_ERROR, TERM_RDMAP_OPCODE,
			    "%s claimed to be roi, but sent no valid hello",
			    address_text(&mpa->link.peer).text);
	release_greeting(mpa);
}
