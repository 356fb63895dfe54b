/* The peer's addresses are dialled in order of preference, a little apart, and the calls overlap, so
 * that one that leads nowhere costs only its head start. Only the lane's maker resumes it, so calls
 * cannot cross. The other end dials in the same way, but only to poke the maker. */
#include "drivers/soft/trunk/search.h"

#include "base/settings.h"
#include "base/stack.h"
#include "drivers/soft/trunk/call.h"
#include "drivers/soft/trunk/trunks.h"

#include <stdlib.h>
#include <string.h>

/* A peer that refuses this many rounds running has ended. */
enum { REFUSED_ROUNDS = 3, PEER_TIMEOUTS_WITHOUT_FAILOVER = 3 };

/* The candidates. The lost path comes early or late, and has two ports: the one that was first dialled,
 * which is all that NAT or a firewall may pass, and the one that the peer keeps. */
enum {
	POKED,
	ALTERNATE,
	DIALLED_EARLY,
	KEPT_EARLY,
	FIRST_LISTED,
	DIALLED_LATE = FIRST_LISTED + MAX_PATHS,
	KEPT_LATE,
	CANDIDATES,
};

#define HEAD_START (8 * MILLISECOND)
#define LONG_HEAD_START (50 * MILLISECOND)
/* The time that a round's last call gets. It doubles each round, for long paths. */
#define FIRST_CALL_TIME (250 * MILLISECOND)
#define LONGEST_CALL_TIME (2 * SECOND)
#define FIRST_PAUSE (5 * MILLISECOND)
#define LONGEST_PAUSE (100 * MILLISECOND)
/* After a reset, a maker that lives calls at once. One that was killed cannot say so. */
#define TIME_TO_CALL_AGAIN (2 * SECOND)

struct search {
	struct lane *lane;
	struct call *calls[CANDIDATES];
	unsigned candidate; /* the next to dial, at `next_at` */
	unsigned round, refused_rounds;
	bool was_denied;	/* by TLS, and the log has said so */
	bool was_answered;	/* by the peer, in any round */
	bool refused, doubtful; /* in this round: by the peer's host, and by anything less certain */
	uint64_t next_at, round_ends_at;
	struct link_steering poked;

	/* From the lane, as it was when the search began. */
	uint64_t lost_at;
	bool is_joining;
	enum lane_loss loss;
	uint32_t received;
	union address local, peer;
	struct link_steering alternate;
	struct paths own_paths, peer_paths;
};

static uint64_t doubled(uint64_t first, unsigned times, uint64_t most)
{
	return MIN(first << MIN(times, 16U), most);
}

static void stop_calling(struct search *search)
{
	for (size_t i = 0; i < CANDIDATES; i++) {
		call_cancel(search->calls[i]);
		search->calls[i] = NULL;
	}
}

void search_stop(struct lane *lane)
{
	if (lane->search)
		stop_calling(lane->search);
	free(lane->search);
	lane->search = NULL;
}

/* With the lane's lock held. NULL, after ending the lane, if out of memory. */
static struct search *search_of(struct lane *lane)
{
	if (lane->search && lane->search->lost_at == lane->lost_at)
		return lane->search;
	search_stop(lane);
	if (!(lane->search = malloc(sizeof *lane->search))) {
		lane_end(lane, ROI_NO_RESOURCES, "there is no memory to look for another path");
		return NULL;
	}
	*lane->search = (struct search){
		.lane = lane,
		.lost_at = lane->lost_at,
		.is_joining = lane->state == LANE_JOINING,
		.loss = lane->state == LANE_JOINING ? LOSS_RESET : lane->loss,
		.received = lane->outbox.received,
		.local = lane->state == LANE_JOINING ? lane->trunk->local : lane->local,
		.peer = lane->peer,
		.alternate = lane->alternate,
		.own_paths = lane->own_paths,
		.peer_paths = lane->peer_paths,
	};
	lane->epoch += lane->is_maker;
	return lane->search;
}

static bool lists(const struct paths *paths, const union address *address)
{
	roi_gid gid = address_gid(address);

	for (size_t i = 0; i < paths->address_count; i++)
		if (memcmp(paths->addresses[i], gid.raw, sizeof gid.raw) == 0)
			return true;
	return false;
}

static bool is_within_host(const struct search *search)
{
	return address_is_loopback(&search->peer) || address_same_host(&search->local, &search->peer);
}

static bool listed_address(const struct search *search, unsigned index, union address *address)
{
	roi_gid gid;

	if (index >= search->peer_paths.address_count)
		return false;
	memcpy(gid.raw, search->peer_paths.addresses[index], sizeof gid.raw);
	*address = address_from_gid(&gid, 0);
	/* Hosts often share an address, as that of a container bridge, and it would lead back here. */
	if (!is_within_host(search) &&
	    (lists(&search->own_paths, address) || address_is_loopback(address)))
		return false;
	return !address_same_host(address, &search->peer) && !address_is_wildcard(address);
}

static bool is_lost_path(size_t candidate)
{
	return candidate == DIALLED_EARLY || candidate == KEPT_EARLY || candidate >= DIALLED_LATE;
}

/* False if this candidate is to be skipped. */
static bool path_of(const struct search *search, unsigned candidate, struct link_steering *path)
{
	const struct lane *lane = search->lane;
	uint16_t kept = lane->trunk->peers.port ? lane->trunk->peers.port : search->peer_paths.port;
	bool was_dialled = lane->is_maker &&
			   (search->is_joining || address_same_host(&lane->dialled, &search->peer) ||
			    !search->peer_paths.port);

	*path = candidate == POKED	 ? search->poked
		: candidate == ALTERNATE ? search->alternate
					 : (struct link_steering){0};
	if (is_lost_path(candidate)) {
		if ((search->loss == LOSS_RESET) != (candidate < FIRST_LISTED))
			return false;
		/* With failover the routing table is free to choose. */
		if (!search->peer_paths.port)
			path->local = search->local;
		address_set_port(&path->local, 0);
		path->peer = search->peer;
		if (candidate == DIALLED_EARLY || candidate == DIALLED_LATE) {
			path->peer = lane->dialled;
			return was_dialled;
		}
		if (was_dialled && address_port(&lane->dialled) == kept)
			return false;
	} else if (candidate >= FIRST_LISTED &&
		   !listed_address(search, candidate - FIRST_LISTED, &path->peer)) {
		return false;
	}
	address_set_port(&path->peer, kept);
	return kept && path->peer.any.sa_family;
}

/* Any other address may be a stranger's on this side of the network, and the address that a peer called
 * from may be that of a NAT. */
static bool speaks_for_peer(const struct search *search, size_t candidate)
{
	return is_lost_path(candidate) && (search->lane->is_maker || is_within_host(search) ||
					   lists(&search->peer_paths, &search->peer));
}

static void note_failure(struct search *search, size_t candidate, const struct link *link)
{
	const struct lane_terms *answer = &link->peer_offer->lane;
	roi_status status = link->failure->status;
	bool is_peers = link->is_carrier && trunk_is_proven(search->lane->trunk, link);
	bool is_refusal = status == ROI_REFUSED || answer->word == LANE_UNKNOWN;

	if (status == ROI_DENIED && !search->was_denied) {
		search->was_denied = true;
		log_warn("failover cannot use the path to %s: %s", address_text(&link->peer).text,
			 link->failure->cause);
	}
	if (is_peers && answer->word == LANE_UNKNOWN)
		search->refused_rounds = REFUSED_ROUNDS;
	search->was_answered |= is_peers;
	search->doubtful |=
		(is_peers && !is_refusal) || (speaks_for_peer(search, candidate) && !is_refusal);
	search->refused |= is_refusal && speaks_for_peer(search, candidate);
	/* A maker that has been poked calls soon. */
	if (is_peers) {
		search->candidate = CANDIDATES;
		search->next_at = clock_now() + FIRST_CALL_TIME;
	} else if (candidate + 1 == search->candidate) {
		search->next_at = 0;
	}
}

static void on_outcome(void *context, struct call *call, struct link *link, bool is_ready)
{
	struct search *search = context;
	struct lane *lane = search->lane;
	size_t candidate = 0;

	while (search->calls[candidate] != call)
		candidate++;
	search->calls[candidate] = NULL;
	actor_kick(&lane->keeper);
	if (!is_ready) {
		note_failure(search, candidate, link);
	} else if (link->is_carrier && lane->is_maker && trunk_is_proven(lane->trunk, link)) {
		search_stop(lane);
		lane_lock(lane);
		lane_adopt(lane, link, link->peer_offer->lane.received);
		lane_unlock(lane);
	} else {
		link->ops->destroy(link);
	}
}

static void call_next(struct search *search, uint64_t now)
{
	const struct lane *lane = search->lane;
	unsigned candidate = search->candidate++;
	struct link_steering path;

	if (search->calls[candidate] || !path_of(search, candidate, &path))
		return;

	struct link_place place = lane_place(lane, &path.local, &path.peer);
	struct link_offer offer = lane_offer(lane, search->is_joining ? LANE_ADD
						   : lane->is_maker   ? LANE_RESUME
								      : LANE_POKE);

	offer.lane.received = search->received;
	if (call_start(&place, &path.peer, &offer, 0, on_outcome, search, &search->calls[candidate]))
		return;
	search->next_at = now + (candidate <= ALTERNATE || candidate == DIALLED_EARLY ? LONG_HEAD_START
										      : HEAD_START);
	search->round_ends_at =
		now + (search->is_joining ? LONGEST_CALL_TIME
					  : doubled(FIRST_CALL_TIME, search->round, LONGEST_CALL_TIME));
}

/* A peer that is stopped is waited for, if the lane is new. Otherwise a path may have died meanwhile.
 */
static bool round_is_over(const struct search *search, uint64_t now)
{
	bool is_calling = false;

	for (size_t i = 0; i < CANDIDATES; i++) {
		if (search->calls[i] && search->is_joining &&
		    address_port(call_local(search->calls[i])))
			return false;
		is_calling |= search->calls[i] != NULL;
	}
	return is_calling ? now >= search->round_ends_at : now >= search->next_at;
}

static void end_round(struct search *search, uint64_t now)
{
	bool is_unanswered = false;

	for (size_t i = 0; i < CANDIDATES; i++)
		is_unanswered |= search->calls[i] && (i == KEPT_EARLY || i == KEPT_LATE);
	stop_calling(search);
	if (search->refused_rounds < REFUSED_ROUNDS)
		search->refused_rounds = search->refused && !search->doubtful && !is_unanswered
						 ? search->refused_rounds + 1
						 : 0;
	search->candidate = 0;
	search->doubtful = search->refused = false;
	search->next_at = now + doubled(FIRST_PAUSE, search->round++, LONGEST_PAUSE);
	search->lane->epoch += search->lane->is_maker;
}

static void note_patience(struct channel *channel)
{
	struct lane *lane = channel->lane;

	if (channel->link.guest)
		lane->patience_ms = MAX(lane->patience_ms, channel->link.silence_limit_ms);
}

/* After a reset, what was on its way is lost, and no request need wait to find that out. */
static void end_as_abandoned(struct lane *lane)
{
	char cause[CAUSE_SIZE];

	stack_format(cause, sizeof cause,
		     "%.120s, and the peer's process has ended or has let go of it",
		     lane->failure.cause);
	lane_end(lane, lane->was_closed ? ROI_OK : ROI_CONNECTION_LOST, cause);
}

/* With the lane's lock held. It returns when to judge again, or 0 if it has ended the lane. */
static uint64_t judge(struct search *search, uint64_t now)
{
	struct lane *lane = search->lane;
	bool has_failover = search->peer_paths.port;
	bool waits_in_vain =
		!lane->is_maker && !has_failover && search->loss == LOSS_RESET && !search->was_answered;

	if (search->is_joining) {
		if (search->round)
			lane_end(lane, ROI_CONNECTION_LOST, "the peer takes no further connection");
		return search->round ? 0 : now + LONGEST_CALL_TIME;
	}
	if (search->refused_rounds == REFUSED_ROUNDS ||
	    (waits_in_vain && now >= search->lost_at + TIME_TO_CALL_AGAIN)) {
		end_as_abandoned(lane);
		return 0;
	}

	uint32_t usual_ms = has_failover ? settings()->failover_timeout_ms
					 : settings()->peer_timeout_ms * PEER_TIMEOUTS_WITHOUT_FAILOVER;

	if (now >= search->lost_at + MAX(usual_ms, lane->patience_ms) * MILLISECOND) {
		lane->patience_ms = 0;
		lane_each_channel(lane, note_patience);
	}

	uint64_t deadline = search->lost_at + MAX(usual_ms, lane->patience_ms) * MILLISECOND;

	if (now < deadline)
		return waits_in_vain ? MIN(deadline, search->lost_at + TIME_TO_CALL_AGAIN) : deadline;
	if (has_failover)
		log_warn("no path to %s was found within %u ms (see failover-timeout-ms)",
			 address_text(&lane->peer).text, MAX(usual_ms, lane->patience_ms));
	lane->outwaited = true;
	lane_end(lane, ROI_CONNECTION_LOST,
		 has_failover ? "no path to its host was found" : "its host has stopped answering");
	return 0;
}

void search_advance(struct lane *lane)
{
	uint64_t now = clock_now();

	if (lane->state == LANE_UP) {
		search_stop(lane);
		return;
	}
	lane_lock(lane);

	struct search *search = lane->state == LANE_ENDED ? NULL : search_of(lane);

	lane_unlock(lane);
	if (!search)
		return;
	while (search->candidate < CANDIDATES && now >= search->next_at &&
	       !(search->is_joining && search->round))
		call_next(search, now);
	if (search->candidate == CANDIDATES && round_is_over(search, now))
		end_round(search, now);
	lane_lock(lane);

	uint64_t deadline = judge(search, now);

	if (search->round)
		lane_let_go(lane);
	lane_unlock(lane);
	if (deadline)
		actor_wake_by(&lane->keeper,
			      MIN(deadline, search->next_at > now
						    ? search->next_at
						    : MAX(search->round_ends_at, now + LONGEST_PAUSE)));
}

void search_take_poke(struct lane *lane, const struct link *poke)
{
	if (lane->state == LANE_UP && poke->peer_offer->lane.epoch != lane->epoch)
		return;
	lane_lose(lane, LOSS_LEFT, "the peer has lost it");

	struct search *search = lane->state == LANE_LOST ? search_of(lane) : NULL;

	if (!search || search->calls[POKED])
		return;
	search->poked = (struct link_steering){.local = poke->local, .peer = poke->peer};
	address_set_port(&search->poked.local, 0);
	search->candidate = POKED;
	search->next_at = 0;
	actor_kick(&lane->keeper);
}
