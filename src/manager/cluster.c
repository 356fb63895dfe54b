#include "manager/cluster.h"

#include "base/clock.h"
#include "base/error.h"
#include "manager/server.h"

#define MASTER_KEY "/roi/master"

/* Long enough to outlast an election among etcd's own members. */
enum { LEASE_SECONDS = 4 };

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

bool cluster_survey(struct cluster *cluster, struct cluster_view *view)
{
	/* A member that has been cut off may still renew, but cannot serve the read that follows. */
	if (cluster->lease && !renew(cluster))
		return false;

	json_t *answer = etcd_call(
		cluster->etcd, "kv/txn",
		json_pack("{s[oo]}", "success", read_of(MASTER_KEY), read_of(CLUSTER_POLICY_KEY)));

	view->master_lease = etcd_number_at(pair_read(answer, 0), "lease");
	view->policy_revision = etcd_number_at(pair_read(answer, 1), "mod_revision");
	return succeeds(answer);
}

static json_t *put_of(const char *key, json_t *value, int64_t lease)
{
	return json_pack("{so so so}", "key", etcd_text(key), "value", value, "lease",
			 etcd_number(lease));
}

static bool put_if_absent(struct cluster *cluster, const char *key, json_t *value, int64_t lease)
{
	json_t *absent = json_pack("{so ss ss ss}", "key", etcd_text(key), "target", "CREATE", "result",
				   "EQUAL", "create_revision", "0");

	return succeeds(etcd_call(cluster->etcd, "kv/txn",
				  json_pack("{s[o] s[{so}]}", "compare", absent, "success",
					    "request_put", put_of(key, value, lease))));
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
	       put_if_absent(cluster, MASTER_KEY, etcd_text(address), cluster->lease);
}

void cluster_resign(struct cluster *cluster)
{
	if (cluster->lease)
		json_decref(etcd_call(cluster->etcd, "lease/revoke", lease_request(cluster)));
	cluster->lease = 0;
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
		return put_if_absent(cluster, CLUSTER_POLICY_KEY, value, 0);
	return succeeds(etcd_call(cluster->etcd, "kv/put", put_of(CLUSTER_POLICY_KEY, value, 0)));
}
