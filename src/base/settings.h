/* Settings. Each is one row of the table in settings.c, and comes from the variable ROI_SOME_NAME. */
#pragma once

#include <roi/status.h>

enum link_choice { LINK_AUTO, LINK_TCP, LINK_SHM, LINK_SCTP };
enum sctp_stack { SCTP_STACK_AUTO, SCTP_STACK_KERNEL, SCTP_STACK_USER };
enum profile { PROFILE_ROCE, PROFILE_IWARP, PROFILE_IB };
enum check_fail { CHECK_FAIL_NEVER, CHECK_FAIL_ERROR, CHECK_FAIL_WARNING };
enum timeouts { TIMEOUTS_PATIENT, TIMEOUTS_EXACT };
enum tristate { TRISTATE_AUTO, TRISTATE_ON, TRISTATE_OFF };

enum { MAX_KEY_POOL = 16384 };

struct port_range {
	uint16_t first, last; /* both 0: any port that the kernel offers */
};

struct settings {
	enum link_choice link;
	enum sctp_stack sctp_stack;
	enum profile profile;
	enum tristate crc;
	bool failover;
	uint32_t failover_timeout_ms;
	bool multipath;
	bool markers;
	bool direct_copy;
	uint32_t mpa_revision;
	int32_t port_offset;
	struct port_range port_range;
	const char *interface; /* names with commas between; "" is all */
	const char *nics;      /* see base/nics.h */
	uint32_t log;	       /* enum log_level */
	uint32_t vectors;      /* 0: one for each CPU, at most 16 */
	uint32_t key_pool;
	uint32_t connect_timeout_ms;
	uint32_t handshake_timeout_ms;
	uint32_t max_handshakes, lanes;
	uint32_t peer_timeout_ms;
	enum timeouts timeouts;
	uint32_t receive_timeout_ms;
	uint32_t multicast_rate;  /* megabits a second */
	const char *sched_groups; /* the framework reads its form */
	const char *fault;	  /* see base/fault_spec.h */
	const char *pcap;
	const char *report;
	bool check;
	enum check_fail check_fail;
	const char *tls_ca, *tls_cert, *tls_key, *tls_names;
	const char *manager; /* see fabric/endpoint.h */
	enum tristate manager_required;
	const char *drivers;
	const char *device;
	const char *ignore_env;
};

/* Reads the environment on the first call. ROI_BAD_SETTING, with a message (base/error.h), for a bad
 * value or a misspelt name. */
roi_status settings_load(void);

/* Loads them if need be. A bad value stands at its default. */
const struct settings *settings(void);

/* roi_setting_set(). */
roi_status settings_choose(const char *name, const char *value);

/* For a module with a copy of base/, before it has threads: takes libroi's in place of its own. */
void settings_adopt(const struct settings *others);

/* Whether any TLS setting is given. Nothing may then leave the host in the clear. */
bool settings_want_tls(void);

static inline bool settings_want_checks(void)
{
	return settings()->check || settings()->check_fail;
}

/* What follows is the table itself, for the command line. */

struct setting {
	const char *name; /* as an option, without the dashes in front */
	size_t offset;	  /* in struct settings */
	const struct setting_type *type;
	const char *words; /* the choices with | between, or else a placeholder for the value */
	int64_t min, max;
	const char *initial;
	const char *help;
};

/* Returned by value, to be used within one expression. */
struct setting_text {
	char text[128];
};

/* NULL past the last. */
const struct setting *setting_at(size_t index);

/* The setting with this option name, or NULL. */
const struct setting *setting_named(const char *name);

/* The setting of which `name`, an option or a variable without ROI_, looks like a slip, or NULL. */
const struct setting *setting_resembling(const char *name);

/* Whether its option alone means "on", and so never takes the next argument. */
bool setting_is_bare(const struct setting *setting);

/* Whether an empty value is refused. Elsewhere it means unset, but a script that lacks a secret must
 * not run in the clear. */
bool setting_needs_value(const struct setting *setting);

struct setting_text setting_variable(const struct setting *setting);

/* The values that it takes, as a phrase. */
struct setting_text setting_accepted(const struct setting *setting);

/* NULL if it takes the value, or else a sentence that calls the setting `label`. It lasts until the
 * thread's next failure (base/error.h). */
const char *setting_objection(const struct setting *setting, const char *label, const char *value);

/* Its chosen value or else that in the environment, or NULL if that is unset or empty. */
const char *setting_given(const struct setting *setting);

/* Whether this NAME=VALUE starts with ROI_ but is neither a setting nor listed in ignore-env. Other
 * programs use the prefix too, so such a variable is refused only if it resembles a setting. */
bool settings_variable_is_stray(const char *entry);
