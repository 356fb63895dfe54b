#include "manager/cluster.h"

#include "base/clock.h"
#include "base/error.h"
#include "manager/server.h"

#define MASTER_KEY "/roi/master"
/* It has no lease. Each master puts it, and deletes it only once it has stopped answering. */
#define TERM_KEY "/roi/term"

/* Long enough to outlast an election among etcd's own members. */
enum { LEASE_SECONDS = 3 };

/* For clocks that run at different rates, and for answers on their way. */
#define LEASE_MARGIN (500 * MILLISECOND)

static bool succeeds(json_t *answer)
{
	bool answered = answer != NULL;

	json_decref(answer);
	return answered;
}

static json_t *lease_request(const struct cluster *cluster)
{
	return json_pack("{so}", "ID", etcd_number(cluster->lease));
}

static bool renew(struct cluster *cluster)
{
	/* etcd counts from some moment after this. */
	uint64_t asked = lease_clock();
	json_t *answer = etcd_call(cluster->etcd, "lease/keepalive", lease_request(cluster));
	int64_t seconds = etcd_number_at(json_object_get(answer, "result"), "TTL");

	if (seconds > 0)
		cluster->lease_end =
			asked + (uint64_t)MIN(seconds, LEASE_SECONDS) * SECOND - LEASE_MARGIN;
	else if (answer)
		cluster->lease = 0;
	return succeeds(answer);
}

static const json_t *first_pair(const json_t *range)
{
	return json_array_get(json_object_get(range, "kvs"), 0);
}

static const json_t *pair_read(const json_t *transaction, size_t index)
{
	const json_t *response = json_array_get(json_object_get(transaction, "responses"), index);

	return first_pair(json_object_get(response, "response_range"));
}

static json_t *read_of(const char *key)
{
	return json_pack("{s{so sb}}", "request_range", "key", etcd_text(key), "keys_only", true);
}

/* A lease may end early: before 3.4.31, a leader that has stalled revokes live ones. But a master
 * answers only for a lease's length from before a read that showed it the key, and so it is enough
 * to wait that long. */
static void note_term(struct cluster *cluster, const json_t *master, const json_t *term)
{
	int64_t revision = etcd_number_at(master, "create_revision");
	bool was_handed_over = etcd_number_at(term, "create_revision") == revision;

	if (revision == cluster->term)
		return;
	cluster->term = revision;
	cluster->term_start = lease_clock() + (was_handed_over ? 0 : LEASE_SECONDS * SECOND);
}

bool cluster_term_has_begun(const struct cluster *cluster)
{
	return cluster->term && lease_clock() >= cluster->term_start;
}

bool cluster_survey(struct cluster *cluster, struct cluster_view *view)
{
	/* A member that has been cut off may still renew, but cannot serve the read that follows. */
	if (cluster->lease && !renew(cluster))
		return false;

	json_t *answer = etcd_call(cluster->etcd, "kv/txn",
				   json_pack("{s[ooo]}", "success", read_of(MASTER_KEY),
					     read_of(CLUSTER_POLICY_KEY), read_of(TERM_KEY)));

	view->master_lease = etcd_number_at(pair_read(answer, 0), "lease");
	view->policy_revision = etcd_number_at(pair_read(answer, 1), "mod_revision");
	if (cluster->lease && view->master_lease == cluster->lease)
		note_term(cluster, pair_read(answer, 0), pair_read(answer, 2));
	return succeeds(answer);
}

static json_t *put_of(const char *key, json_t *value, int64_t lease)
{
	return json_pack("{so so so}", "key", etcd_text(key), "value", value, "lease",
			 etcd_number(lease));
}

/* Carries out an array of requests if the key was made at that revision, or for 0 is absent. */
static bool if_created_at(struct cluster *cluster, const char *key, int64_t revision, json_t *requests)
{
	json_t *test = json_pack("{so ss ss so}", "key", etcd_text(key), "target", "CREATE", "result",
				 "EQUAL", "create_revision", etcd_number(revision));

	return succeeds(etcd_call(cluster->etcd, "kv/txn",
				  json_pack("{s[o] so}", "compare", test, "success", requests)));
}

static bool take_lease(struct cluster *cluster)
{
	json_t *answer = etcd_call(cluster->etcd, "lease/grant",
				   json_pack("{so}", "TTL", etcd_number(LEASE_SECONDS)));

	cluster->lease = etcd_number_at(answer, "ID");
	if (succeeds(answer) && !cluster->lease)
		fail(ROI_FAILURE, "etcd granted no lease");
	return cluster->lease != 0;
}

bool cluster_campaign(struct cluster *cluster, const char *address)
{
	return (cluster->lease || take_lease(cluster)) &&
	       if_created_at(cluster, MASTER_KEY, 0,
			     json_pack("[{so} {so}]", "request_put",
				       put_of(MASTER_KEY, etcd_text(address), cluster->lease),
				       "request_put", put_of(TERM_KEY, etcd_text(address), 0)));
}

void cluster_resign(struct cluster *cluster)
{
	if (cluster_term_has_begun(cluster))
		if_created_at(
			cluster, MASTER_KEY, cluster->term,
			json_pack("[{s{so}}]", "request_delete_range", "key", etcd_text(TERM_KEY)));
	if (cluster->lease)
		json_decref(etcd_call(cluster->etcd, "lease/revoke", lease_request(cluster)));
	cluster->lease = cluster->term = 0;
}

bool cluster_load_policy(struct cluster *cluster, struct text *text, int64_t *revision)
{
	json_t *answer = etcd_call(cluster->etcd, "kv/range",
				   json_pack("{so}", "key", etcd_text(CLUSTER_POLICY_KEY)));

	if (!answer)
		return false;
	*revision = etcd_number_at(first_pair(answer), "mod_revision");
	text->bytes = etcd_bytes_at(first_pair(answer), "value", &text->length);
	json_decref(answer);
	return text->bytes != NULL;
}

bool cluster_store_policy(struct cluster *cluster, const struct text *text, bool replace)
{
	json_t *value = etcd_bytes(text->bytes, text->length);

	if (!replace)
		return if_created_at(
			cluster, CLUSTER_POLICY_KEY, 0,
			json_pack("[{so}]", "request_put", put_of(CLUSTER_POLICY_KEY, value, 0)));
	return succeeds(etcd_call(cluster->etcd, "kv/put", put_of(CLUSTER_POLICY_KEY, value, 0)));
}
