/* Finding a new path. The peer's addresses are dialled in order of preference, a little apart, and the
 * dials overlap, so that one that leads nowhere costs only its head start. The holder watches one
 * descriptor at most, so they are looked at by the clock. */
#include "base/clock.h"
#include "base/log.h"
#include "stream/resume_state.h"

#include <errno.h>

/* A peer that refuses this many rounds running has ended. */
enum { REFUSED_ROUNDS = 3 };

/* The candidates. The lost path has two places, of which it takes one. */
enum { ALTERNATE, LOST_PATH_EARLY, FIRST_LISTED, LOST_PATH_LATE = FIRST_LISTED + RESUME_MAX_ADDRESSES };

_Static_assert(LOST_PATH_LATE + 1 == RESUME_CANDIDATES, "each candidate has a place for its dial");

#define HEAD_START (8 * MILLISECOND)
#define ALTERNATE_HEAD_START (50 * MILLISECOND)
/* The time that a round's last dial gets. It doubles each round, for long paths. */
#define FIRST_DIAL_TIME (250 * MILLISECOND)
#define LONGEST_DIAL_TIME (2 * SECOND)
#define FIRST_PAUSE (5 * MILLISECOND)
#define SHORTEST_GLANCE (200 * MICROSECOND)
#define LONGEST_PAUSE (100 * MILLISECOND)

static uint64_t doubled(uint64_t first, unsigned times, uint64_t most)
{
	return MIN(first << MIN(times, 16U), most);
}

static void drop(struct stream **stream)
{
	if (*stream)
		(*stream)->ops->close(*stream, true);
	*stream = NULL;
}

void resume_stop_dialling(struct resume_search *search)
{
	for (size_t i = 0; i < RESUME_CANDIDATES; i++)
		drop(&search->dials[i]);
	drop(&search->left);
}

static bool is_dialling(const struct resume_search *search)
{
	for (size_t i = 0; i < RESUME_CANDIDATES; i++)
		if (search->dials[i])
			return true;
	return false;
}

static bool lists(const struct resume_terms *terms, const union address *address)
{
	roi_gid gid = address_gid(address);

	for (size_t i = 0; i < terms->address_count; i++)
		if (memcmp(terms->addresses[i], gid.raw, sizeof gid.raw) == 0)
			return true;
	return false;
}

static bool listed_address(const struct resume *resume, unsigned index, union address *address)
{
	roi_gid gid;

	if (index >= resume->agreement.peer.address_count)
		return false;
	memcpy(gid.raw, resume->agreement.peer.addresses[index], sizeof gid.raw);
	*address = address_from_gid(&gid, 0);
	/* Hosts often share an address, as that of a container bridge, and it would lead back here. */
	if (!resume->stream.within_host &&
	    (lists(&resume->agreement.own, address) || address_is_loopback(address)))
		return false;
	return !address_same_host(address, &resume->stream.peer) && !address_is_wildcard(address);
}

/* False if this candidate is to be skipped. */
static bool route_of(const struct resume *resume, unsigned candidate, struct stream_route *route)
{
	switch (candidate) {
	case ALTERNATE:
		route->local = resume->alternate.local;
		route->peer = resume->alternate.peer;
		return route->peer.any.sa_family != AF_UNSPEC;
	case LOST_PATH_EARLY:
	case LOST_PATH_LATE:
		route->peer = resume->stream.peer;
		return resume->search.was_reset == (candidate == LOST_PATH_EARLY);
	default:
		return listed_address(resume, candidate - FIRST_LISTED, &route->peer);
	}
}

static void dial_next(struct resume *resume, uint64_t now)
{
	struct resume_search *search = &resume->search;
	struct stream_route route = {.zone = resume->agreement.zone,
				     .traffic_class = resume->agreement.traffic_class};
	unsigned candidate = search->candidate++;

	if (!route_of(resume, candidate, &route))
		return;
	address_set_port(&route.peer, resume->agreement.peer.port);
	if (stream_dial(&route, &search->dials[candidate])) {
		search->dials[candidate] = NULL;
		return;
	}
	search->next_at = now + (candidate == ALTERNATE ? ALTERNATE_HEAD_START : HEAD_START);
	search->round_ends_at = now + doubled(FIRST_DIAL_TIME, search->round, LONGEST_DIAL_TIME);
}

/* Any other address may be a stranger's on this side of the network, and the address that a peer
 * called from may be that of a NAT. */
static bool speaks_for_peer(const struct resume *resume, size_t candidate)
{
	return (candidate == LOST_PATH_EARLY || candidate == LOST_PATH_LATE) &&
	       (resume->agreement.is_arbiter || resume->stream.within_host ||
		lists(&resume->agreement.peer, &resume->stream.peer));
}

void resume_note_refusal(struct resume *resume)
{
	resume->search.refused |= speaks_for_peer(resume, resume->search.chosen);
}

void resume_note_denial(struct resume *resume, const struct stream *path)
{
	if (path->error != EACCES || !path->reason || resume->search.was_denied)
		return;
	resume->search.was_denied = true;
	log_warn("failover cannot use the path to %s: %s", address_text(&path->peer).text,
		 path->reason);
}

static struct stream *take_open_dial(struct resume *resume)
{
	struct resume_search *search = &resume->search;

	for (unsigned i = 0; i < RESUME_CANDIDATES; i++) {
		struct stream *dial = search->dials[i];
		int result = dial ? dial->ops->open(dial) : STREAM_AGAIN;

		if (result == STREAM_AGAIN)
			continue;
		if (result == 0 && resume_is_same_peer(resume, dial)) {
			search->dials[i] = NULL;
			search->chosen = i;
			return dial;
		}
		resume_note_denial(resume, dial);
		search->refused |= dial->error == ECONNREFUSED && speaks_for_peer(resume, i);
		if (i + 1 == search->candidate)
			search->next_at = 0;
		drop(&search->dials[i]);
	}
	return NULL;
}

static void end_round(struct resume *resume, uint64_t now)
{
	struct resume_search *search = &resume->search;

	resume_stop_dialling(search);
	search->refused_rounds = search->refused && !search->answered ? search->refused_rounds + 1 : 0;
	search->candidate = 0;
	search->answered = search->refused = false;
	search->next_at = now + doubled(FIRST_PAUSE, search->round++, LONGEST_PAUSE);
	if (search->refused_rounds == REFUSED_ROUNDS)
		resume_fail(resume, ECONNRESET,
			    "the peer's process has ended, or has let go of the connection");
}

uint64_t resume_next_glance(const struct resume_search *search, uint64_t now)
{
	return now + MIN(MAX((now - search->started_at) / 8, SHORTEST_GLANCE), LONGEST_PAUSE);
}

struct stream *resume_search(struct resume *resume, uint64_t now)
{
	struct resume_search *search = &resume->search;
	struct stream *found;

	while (!(found = take_open_dial(resume)) && search->candidate < RESUME_CANDIDATES &&
	       now >= search->next_at)
		dial_next(resume, now);
	if (!found && search->candidate == RESUME_CANDIDATES &&
	    (!is_dialling(search) || now >= search->round_ends_at))
		end_round(resume, now);
	return found;
}
