/* The fabric's policy, and each node's share of it. docs/fabric.md gives its format. */
#pragma once

#include "wire/fabric.h"

enum {
	POLICY_VERSION = 1,
	POLICY_MAX_SIZE = 256 * 1024,
	POLICY_MAX_SECTIONS = 1024,
	POLICY_MAX_MEMBERS = 8192,
	PARTITION_MASK = 0x7fff,
};

enum policy_choice { POLICY_UNSAID, POLICY_YES, POLICY_NO };

/* The nodes with this identity, or if that is empty, with an address under this prefix. */
struct policy_member {
	char identity[ROI_NAME_SIZE];
	roi_gid prefix;
	uint8_t bits;
	bool full;
};

/* A partition, or with key 0 a rule for some nodes. */
struct policy_section {
	uint16_t key;
	enum policy_choice manager, reregister;
	size_t first_member, member_count;
};

struct policy {
	uint8_t dscp;
	uint32_t timeout_ms, grace_ms;
	size_t section_count, member_count;
	struct policy_section sections[POLICY_MAX_SECTIONS];
	struct policy_member members[POLICY_MAX_MEMBERS];
};

struct policy_fault {
	unsigned line; /* 0 if it is no one line's */
	char cause[256];
};

/* What holds when there is no file. NULL if out of memory. free() ends a policy. */
struct policy *policy_default(void);

/* NULL, with the first fault, if it is refused. */
struct policy *policy_parse(const char *text, size_t length, struct policy_fault *fault);

/* Whether any member is an identity, which only TLS can prove. */
bool policy_names_identities(const struct policy *policy);

struct fabric_share policy_share(const struct policy *policy, const struct fabric_node *node);

/* The node's key for the partition of `pkey`, or with 0 its first. 0 if it has none. */
uint16_t share_key(const struct fabric_share *share, uint16_t pkey);

/* Our key for a partition in which we may reach them: that of `pkey`, or with 0 the first. Else 0. */
uint16_t share_reach(const struct fabric_share *ours, const struct fabric_share *theirs, uint16_t pkey);
