/* The hellos that two roi ends exchange over MPA, which may move the link to shared memory. */
#include "link/mpa/mpa.h"

#include "base/log.h"
#include "base/settings.h"
#include "stream/tcp.h"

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

static void queue_hello(struct mpa_link *mpa, struct hello hello)
{
	uint8_t terms[LANE_TERMS_SIZE];

	lane_terms_encode(terms, &mpa->startup->offer.lane);
	hello.lane = (struct hello_value){terms, sizeof terms};
	/* A hello is one FPDU, even where the transport's segments are tiny. */
	mpa->out.segment_size = MAX(mpa->out.segment_size, 2 * HELLO_MAX_SIZE);
	startup_send_hello(mpa->startup, hello);
}

static struct hello_value text_value(const char *text)
{
	return (struct hello_value){(const uint8_t *)text, strnlen(text, HELLO_MAX_VALUE)};
}

static void abandon_without_shm(struct mpa_link *mpa, const char *reason)
{
	startup_abandon(mpa->startup, ROI_NOT_SUPPORTED, TERM_NONE,
			"cannot use the shm link with %s: %s", address_text(&mpa->link.peer).text,
			reason);
}

bool mpa_misses_shm(struct mpa_link *mpa, bool extended)
{
	const char *obstacle = "the peer is not roi in its default profile";

	if (settings()->link != LINK_SHM || (extended && mpa->stream->within_host))
		return false;
	if (!mpa->stream->within_host)
		obstacle = "the peer is on another host";
	else if (mpa->startup->plain_ddp)
		obstacle = "plain DDP does not run on it";
	else if (settings()->profile == PROFILE_IWARP)
		obstacle = "the iwarp profile does not allow it";
	abandon_without_shm(mpa, obstacle);
	return true;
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

/* A lane keeps the kind of carrier that it began with. */
static bool may_use_shm(const struct mpa_link *mpa, const struct lane_terms *call)
{
	return mpa->stream->within_host && call->word <= LANE_ADD &&
	       (settings()->link == LINK_AUTO || settings()->link == LINK_SHM);
}

void mpa_send_first_hello(struct mpa_link *mpa)
{
	struct mpa_startup *own = mpa_startup_of(mpa);
	uint8_t option[SHM_OPTION_SIZE];
	struct hello hello = {0};

	if (may_use_shm(mpa, &mpa->startup->offer.lane)) {
		if (shm_invite(own->route.zone, option, &own->invitation) == ROI_OK)
			hello.shm = (struct hello_value){option, sizeof option};
		else if (insists_on_shm(mpa, error_message()))
			return;
		else
			log_info("staying on TCP: %s", error_message());
	}
	queue_hello(mpa, hello);
	startup_enter(mpa->startup, PHASE_HELLO);
}

static roi_status take_up_shm(struct mpa_link *mpa)
{
	struct mpa_startup *own = mpa_startup_of(mpa);

	if (!own->is_invited)
		return fail(ROI_NOT_SUPPORTED, "the peer did not offer it");
	if (!may_use_shm(mpa, &mpa->link.peer_offer->lane))
		return fail(ROI_NOT_SUPPORTED,
			    "the listening end is set to another link, or is on another host");

	roi_status status =
		shm_take_up(own->route.zone, own->shm_option, sizeof own->shm_option, &own->successor);

	if (status) {
		own->successor = NULL;
		log_info("staying on TCP: %s", error_message());
	}
	return status;
}

void mpa_answer_hello(struct mpa_link *mpa, bool accept)
{
	if (!accept) {
		queue_hello(mpa, (struct hello){0});
		startup_abandon(mpa->startup, ROI_REJECTED, TERM_NONE, "turned %s away",
				startup_peer(mpa->startup).text);
		return;
	}

	roi_status status = take_up_shm(mpa);
	const char *reason = status ? error_message() : NULL;
	uint8_t option[HELLO_MAX_VALUE] = {reason ? SHM_DECLINED : SHM_TAKEN};
	size_t length = reason ? strnlen(reason, sizeof option - 1) : 0;

	if (reason && insists_on_shm(mpa, reason)) {
		/* An invitation ends with its call, so this is no cause for a warning. A caller that is
		 * still there has been told. */
		if (status == ROI_UNREACHABLE || status == ROI_CONNECTION_LOST)
			mpa->link.failure->status = status;
		return;
	}
	if (reason)
		memcpy(option + 1, reason, length);
	queue_hello(mpa, (struct hello){
				 .shm = {mpa_startup_of(mpa)->is_invited ? option : NULL, 1 + length}});
	tcp_set_traffic_class(mpa->stream->fd, mpa->link.peer_offer->lane.traffic_class);
	startup_enter(mpa->startup, PHASE_FLUSH);
}

/* The hello's bytes will be gone when the owner answers. */
static void take_first_hello(struct mpa_link *mpa, const struct hello *theirs)
{
	struct mpa_startup *own = mpa_startup_of(mpa);

	own->is_invited = theirs->shm.bytes;
	if (own->is_invited)
		memcpy(own->shm_option, theirs->shm.bytes,
		       MIN(theirs->shm.length, sizeof own->shm_option));
	startup_enter(mpa->startup, PHASE_ANSWER);
}

static void take_last_hello(struct mpa_link *mpa, const struct hello *theirs)
{
	struct mpa_startup *own = mpa_startup_of(mpa);
	struct shm_invitation *invitation = own->invitation;
	struct hello_value option = theirs->shm;

	startup_enter(mpa->startup, PHASE_FLUSH);
	if (invitation && option.length && option.bytes[0] == SHM_TAKEN) {
		own->invitation = NULL;
		if (shm_complete(invitation, &own->successor) == ROI_OK)
			return;
		own->successor = NULL;
		abandon_without_shm(mpa, error_message());
	} else if (settings()->link == LINK_SHM) {
		abandon_without_shm(mpa, option.length
						 ? escape(option.bytes + 1, option.length - 1).text
						 : "the peer does not know it");
	}
}

void mpa_await_hello(struct mpa_link *mpa)
{
	struct lane_terms *terms = &mpa->link.peer_offer->lane;
	struct hello hello;

	if (!startup_await_hello(mpa->startup, mpa->startup->initiator, &hello))
		return;
	if (hello.refusal.bytes)
		startup_abandon(mpa->startup, ROI_NOT_SUPPORTED, TERM_NONE, "%s cannot go on: %s",
				startup_peer(mpa->startup).text,
				escape(hello.refusal.bytes, hello.refusal.length).text);
	else if (!lane_terms_decode(hello.lane.bytes, hello.lane.length, terms))
		startup_abandon(mpa->startup, ROI_PROTOCOL_ERROR, TERM_RDMAP_OPCODE,
				"%s sent a hello with no terms for a lane",
				startup_peer(mpa->startup).text);
	else if (!mpa->startup->initiator)
		take_first_hello(mpa, &hello);
	else if (terms->word == LANE_WELCOME)
		take_last_hello(mpa, &hello);
	else
		startup_abandon(mpa->startup, ROI_REJECTED, TERM_NONE, "%s takes no such lane",
				startup_peer(mpa->startup).text);
}
