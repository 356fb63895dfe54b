#include "manager/policy.h"

#include "base/log.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* The grace period covers a node that first waits out a dead manager, and ends within the timeout. */
enum { DEFAULT_TIMEOUT_MS = 5000, DEFAULT_GRACE_MS = 4000 };

enum membership { OUTSIDER, LIMITED, FULL };

struct policy *policy_default(void)
{
	struct policy *policy = calloc(1, sizeof *policy);

	if (!policy)
		return NULL;
	policy->timeout_ms = DEFAULT_TIMEOUT_MS;
	policy->grace_ms = DEFAULT_GRACE_MS;
	return policy;
}

bool policy_names_identities(const struct policy *policy)
{
	for (size_t i = 0; i < policy->member_count; i++)
		if (*policy->members[i].identity)
			return true;
	return false;
}

static bool has_prefix(const roi_gid *gid, const roi_gid *prefix, unsigned bits)
{
	unsigned whole = bits / 8, rest = bits % 8;

	return !memcmp(gid->raw, prefix->raw, whole) &&
	       (!rest || !((gid->raw[whole] ^ prefix->raw[whole]) >> (8 - rest)));
}

static bool matches(const struct policy_member *member, const struct fabric_node *node)
{
	if (*member->identity)
		return !strcasecmp(member->identity, node->identity);
	for (size_t i = 0; i < node->gid_count; i++)
		if (has_prefix(&node->gids[i], &member->prefix, member->bits))
			return true;
	/* `all` takes in one that has no address too. */
	return !member->bits;
}

static enum membership membership_of(const struct policy *policy, const struct policy_section *section,
				     const struct fabric_node *node)
{
	const struct policy_member *members = &policy->members[section->first_member];
	enum membership found = OUTSIDER;

	for (size_t i = 0; i < section->member_count && found != FULL; i++)
		if (matches(&members[i], node))
			found = members[i].full ? FULL : LIMITED;
	return found;
}

/* Notes what each address has of the key that comes next. */
static void divide_key(struct fabric_share *share, const struct policy *policy,
		       const struct policy_section *section, const struct fabric_node *node,
		       enum membership whole)
{
	uint64_t bit = UINT64_C(1) << share->pkey_count;
	struct fabric_node alone = *node;

	alone.gid_count = 1;
	for (size_t i = 0; i < node->gid_count; i++) {
		share->addresses[i].gid = alone.gids[0] = node->gids[i];

		enum membership membership = section ? membership_of(policy, section, &alone) : FULL;

		share->addresses[i].member |= membership != OUTSIDER ? bit : 0;
		share->addresses[i].full |= membership == FULL ? bit : 0;
		if (membership != whole)
			share->address_count = node->gid_count;
	}
}

/* With no section, it is the default partition with everyone a full member. */
static void add_key(struct fabric_share *share, const struct policy *policy,
		    const struct policy_section *section, const struct fabric_node *node)
{
	enum membership membership = section ? membership_of(policy, section, node) : FULL;
	uint16_t key = section ? section->key : PARTITION_MASK;

	if (membership == OUTSIDER)
		return;
	if (share->pkey_count == FABRIC_MAX_PKEYS) {
		log_warn("a node on %s is left out of partition %#06x: it is in %d already", node->host,
			 key, FABRIC_MAX_PKEYS);
		return;
	}
	divide_key(share, policy, section, node, membership);
	share->pkeys[share->pkey_count++] = membership == FULL ? key | FABRIC_FULL_MEMBER : key;
}

static const struct policy_section *default_partition(const struct policy *policy)
{
	for (size_t i = 0; i < policy->section_count; i++)
		if (policy->sections[i].key == PARTITION_MASK)
			return &policy->sections[i];
	return NULL;
}

static void apply_rule(struct fabric_share *share, const struct policy_section *rule)
{
	if (rule->manager)
		share->manager_barred = rule->manager == POLICY_NO;
	if (rule->reregister)
		share->reregister = rule->reregister == POLICY_YES;
}

struct fabric_share policy_share(const struct policy *policy, const struct fabric_node *node)
{
	struct fabric_share share = {
		.dscp = policy->dscp, .timeout_ms = policy->timeout_ms, .reregister = true};

	add_key(&share, policy, default_partition(policy), node);
	for (size_t i = 0; i < policy->section_count; i++) {
		const struct policy_section *section = &policy->sections[i];

		if (!section->key && membership_of(policy, section, node) != OUTSIDER)
			apply_rule(&share, section);
		else if (section->key && section->key != PARTITION_MASK)
			add_key(&share, policy, section, node);
	}
	return share;
}

static bool is_partition(uint16_t key, uint16_t wanted)
{
	return !(wanted & PARTITION_MASK) || !((key ^ wanted) & PARTITION_MASK);
}

uint16_t share_key(const struct fabric_share *share, uint16_t pkey)
{
	for (size_t i = 0; i < share->pkey_count; i++)
		if (is_partition(share->pkeys[i], pkey))
			return share->pkeys[i];
	return 0;
}

uint16_t share_reach(const struct fabric_share *ours, const struct fabric_share *theirs, uint16_t pkey)
{
	for (size_t i = 0; i < ours->pkey_count; i++) {
		uint16_t our_key = ours->pkeys[i];
		uint16_t their_key = is_partition(our_key, pkey) ? share_key(theirs, our_key) : 0;

		if (their_key && (our_key | their_key) & FABRIC_FULL_MEMBER)
			return our_key;
	}
	return 0;
}
