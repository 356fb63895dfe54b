/* The hellos that two roi ends exchange over MPA, which may move the link to shared memory. */
#include "link/mpa/mpa.h"

#include "base/log.h"
#include "base/random.h"
#include "base/settings.h"
#include "link/shm/shm.h"
#include "stream/resume.h"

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

/* The initiator offers whenever it is asked to, and the responder agrees or says nothing. */
static struct hello_value offer_resuming(struct mpa_link *mpa, uint8_t *option)
{
	const struct mpa_startup *own = mpa_startup_of(mpa);
	struct resume_terms *terms = &mpa->startup->offer.resume;

	if (!terms->port || own->successor || (!mpa->startup->initiator && !own->peer_resume.port))
		return (struct hello_value){0};
	random_fill(terms->id, sizeof terms->id);
	random_fill(terms->proof, sizeof terms->proof);
	return (struct hello_value){option, resume_terms_encode(option, terms)};
}

void mpa_start_resuming(struct mpa_link *mpa)
{
	const struct mpa_startup *own = mpa_startup_of(mpa);
	struct mpa_input *in = &mpa->in;
	struct resume_agreement agreement = {mpa->startup->offer.resume, own->peer_resume,
					     mpa->startup->initiator, own->route.zone,
					     own->route.traffic_class};

	if (own->successor || !agreement.peer.port) {
		if (!own->successor && mpa->startup->offer.resume.port && !own->loop)
			log_warn("the connection with %s will not survive a lost path: %s",
				 address_text(&mpa->link.peer).text,
				 mpa->link.extended ? "the peer has not asked for failover"
						    : "standard iWARP has no failover");
		return;
	}

	struct stream *stream = resume_wrap(
		mpa->stream, &agreement, in->bytes ? in->bytes + in->start : NULL, in->end - in->start);

	if (!stream) {
		startup_abandon(mpa->startup, ROI_NO_RESOURCES, TERM_NONE,
				"out of memory for failover");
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
	uint8_t resume[RESUME_MAX_OPTION];

	hello.resume = offer_resuming(mpa, resume);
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
	mpa->link.failure.accepted = false;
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

static bool may_use_shm(const struct mpa_link *mpa)
{
	return mpa->stream->within_host &&
	       (settings()->link == LINK_AUTO || settings()->link == LINK_SHM);
}

void mpa_send_first_hello(struct mpa_link *mpa)
{
	struct mpa_startup *own = mpa_startup_of(mpa);
	uint8_t option[SHM_OPTION_SIZE];
	struct hello hello = {0};

	if (may_use_shm(mpa)) {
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

/* NULL if the invitation was taken up, or else the reason. */
static const char *take_up_shm(struct mpa_link *mpa, struct hello_value option)
{
	struct mpa_startup *own = mpa_startup_of(mpa);

	if (!option.bytes)
		return "the peer did not offer it";
	if (!may_use_shm(mpa))
		return "the listening end is set to another link, or is on another host";
	if (shm_take_up(own->route.zone, option.bytes, option.length, &own->successor) == ROI_OK)
		return NULL;
	own->successor = NULL;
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
	startup_enter(mpa->startup, PHASE_FLUSH);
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
	struct mpa_startup *own = mpa_startup_of(mpa);
	struct hello hello;

	if (!startup_await_hello(mpa->startup, mpa->startup->initiator, &hello))
		return;
	if (mpa->startup->offer.resume.port && hello.resume.bytes)
		resume_terms_decode(hello.resume.bytes, hello.resume.length, &own->peer_resume);
	if (hello.refusal.bytes) {
		mpa->link.failure.accepted = false;
		startup_abandon(mpa->startup, ROI_NOT_SUPPORTED, TERM_NONE, "%s cannot go on: %s",
				address_text(&mpa->link.peer).text,
				escape(hello.refusal.bytes, hello.refusal.length).text);
	} else if (mpa->startup->initiator) {
		take_last_hello(mpa, &hello);
	} else {
		answer_hello(mpa, &hello);
	}
}
