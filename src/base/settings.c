#include "base/settings.h"

#include "base/error.h"
#include "base/fault_spec.h"
#include "base/nics.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PREFIX "ROI_"
enum { PREFIX_LENGTH = sizeof(PREFIX) - 1, LONGEST_NAME = 48, HOUR_MS = 3600 * 1000 };

struct setting_type {
	/* Stores into `member` only on success. */
	bool (*parse)(const struct setting *setting, const char *text, void *member);
	void (*describe)(const struct setting *setting, struct setting_text *phrase);
};

static const struct setting_type choice_type, switch_type, bare_type, number_type, ports_type,
	names_type, text_type, faults_type, nics_type;

/* Choices are listed in the order of their enum. Choices and numbers are held in 32 bits. */
#define AT(member) offsetof(struct settings, member)
#define CHOICE(member, words) AT(member), &choice_type, words, 0, 0
#define SWITCH(member) AT(member), &switch_type, "on|off", 0, 0
#define BARE(member) AT(member), &bare_type, "on|off", 0, 0
#define NUMBER(member, min, max) AT(member), &number_type, "N", min, max
#define PORTS(member) AT(member), &ports_type, "A-B", 1, UINT16_MAX
#define NAMES(member, form) AT(member), &names_type, form, 0, 0
#define TEXT(member, form) AT(member), &text_type, form, 0, 0
#define NICS(member) AT(member), &nics_type, "NAME[=INTERFACE][,...]", 0, 0
#define FAULTS(member) AT(member), &faults_type, "SPEC", 0, 0

static const struct setting table[] = {
	{"link", CHOICE(link, "auto|tcp|shm|sctp"), "auto",
	 "How data travels. auto takes shared memory within a host and TCP otherwise. Any other choice "
	 "is used or the connection fails."},
	{"sctp-stack", CHOICE(sctp_stack, "auto|kernel|usrsctp"), "auto",
	 "The SCTP under the sctp link. auto takes the kernel's if it has one, and else usrsctp over "
	 "UDP."},
	{"profile", CHOICE(profile, "roce|iwarp|ib"), "roce",
	 "The kind of device that programs see. iwarp also sends nothing outside the RFCs. ib is "
	 "InfiniBand, with LIDs that reach the hosts of a subnet."},
	{"crc", CHOICE(crc, "auto|on|off"), "auto",
	 "Whether to ask for a CRC32C on every frame. auto asks, except within a host or under TLS."},
	{"nics", NICS(nics), "roi0",
	 "The devices, by name. One that is given an interface uses that alone, and the others share "
	 "them all."},
	{"interface", NAMES(interface, "NAME[,NAME]"), "",
	 "The network interfaces that the devices use. Empty is all."},
	{"port-range", PORTS(port_range), "any",
	 "The TCP ports that roi picks from when it listens for queue pairs connected by hand, or for "
	 "an rdma_cm port whose TCP port is in use."},
	{"port-offset", NUMBER(port_offset, -65535, 65535), "0",
	 "Added to every rdma_cm port, for programs that use one number for TCP too under the iwarp "
	 "profile. Both ends need the same value."},
	{"lanes", NUMBER(lanes, 1, 64), "8",
	 "The most connections that two processes use to spread threads, and for one long message."},
	{"failover", SWITCH(failover), "off",
	 "Carry a connection on over another path when its own is lost. Both ends need it."},
	{"failover-timeout-ms", NUMBER(failover_timeout_ms, 1, HOUR_MS), "30000",
	 "How long a connection that has lost its path looks for another."},
	{"multipath", SWITCH(multipath), "off",
	 "Spread each connection over several paths with the kernel's MPTCP. Both ends need it."},
	{"tls-ca", TEXT(tls_ca, "FILE"), "",
	 "The authorities, in PEM, whose certificates peers must hold. With tls-cert and tls-key, it "
	 "puts every connection under mutual TLS 1.3."},
	{"tls-cert", TEXT(tls_cert, "FILE"), "",
	 "This host's certificate in PEM, followed by any intermediate ones."},
	{"tls-key", TEXT(tls_key, "FILE"), "", "The private key of tls-cert, in PEM."},
	{"tls-names", NAMES(tls_names, "NAME[,NAME]"), "",
	 "A peer's certificate must hold one of these DNS names or IP addresses, wherever the peer is. "
	 "A name that starts with a dot stands for all under it."},
	{"manager", TEXT(manager, "ADDR[,ADDR]"), "",
	 "The fabric managers to register with, each as HOST or HOST:PORT. Empty is none."},
	{"manager-required", CHOICE(manager_required, "auto|on|off"), "auto",
	 "What waits, for up to connect-timeout-ms, until a fabric manager has given the partitions. "
	 "With auto, traffic with other processes; with on, opening the device; with off, nothing."},
	{"log", CHOICE(log, "off|error|warn|info|debug"), "warn",
	 "How much to write to standard error."},
	{"check", BARE(check), "off",
	 "Explain misuse of verbs, with the numbers involved and call stacks."},
	{"check-fail", CHOICE(check_fail, "never|error|warning"), "never",
	 "Check, and turn exit status 0 into 66 after a finding of this grade or worse."},
	{"fault", FAULTS(fault), "",
	 "Faults to inject, such as 'request:nth=100,status=rem_access_err' or 'drop:share=1%;seed=7'. "
	 "The kinds are request, verb, delay, drop, refuse, break, port-down and kill."},
	{"pcap", TEXT(pcap, "FILE"), "",
	 "Write what crosses every link to this file, for Wireshark. Further processes add their pid "
	 "to the name."},
	{"report", TEXT(report, "FILE"), "",
	 "Each process that has opened a device appends a line of JSON to this file as it ends, with "
	 "how much went through roi."},
	{"direct-copy", SWITCH(direct_copy), "on",
	 "On the shm link, copy straight between processes where the kernel allows it."},
	{"markers", SWITCH(markers), "off", "Ask standard iWARP peers to send MPA markers."},
	{"mpa-revision", NUMBER(mpa_revision, 1, 2), "2", "The highest MPA revision to offer."},
	{"vectors", NUMBER(vectors, 0, 64), "0",
	 "Completion vectors, each with a thread once it is used. 0 is one for each CPU, at most 16."},
	{"sched-groups", NAMES(sched_groups, "NAME=COUNT[@CPU[-CPU]][,...]"), "",
	 "Groups of vectors that native programs ask for by name, each as NAME=COUNT or "
	 "NAME=COUNT@CPU[-CPU]."},
	{"key-pool", NUMBER(key_pool, 0, MAX_KEY_POOL), "64",
	 "How many keys a native program can take with ROI_KEY_NOSLEEP before the pool is empty."},
	{"drivers", NAMES(drivers, "NAME|PATH[,...]"), "",
	 "Driver plug-ins to load, by name or by path."},
	{"device", NAMES(device, "NAME"), "",
	 "The device that native programs open by default. Empty is the first."},
	{"connect-timeout-ms", NUMBER(connect_timeout_ms, 1, HOUR_MS), "30000",
	 "How long making a connection may take."},
	{"handshake-timeout-ms", NUMBER(handshake_timeout_ms, 1, HOUR_MS), "5000",
	 "How long an incoming peer may take to send its request."},
	{"max-handshakes", NUMBER(max_handshakes, 1, 1 << 20), "1024",
	 "How many incoming connections a listener lets start up at once."},
	{"peer-timeout-ms", NUMBER(peer_timeout_ms, 1, HOUR_MS), "10000",
	 "How long a host may be silent before it counts as dead, unless the queue pair's retries last "
	 "longer."},
	{"timeouts", CHOICE(timeouts, "patient|exact"), "patient",
	 "With exact, a request fails as soon as it would on an adapter. With patient, it also waits "
	 "out "
	 "the limits that suit a loaded host."},
	{"receive-timeout-ms", NUMBER(receive_timeout_ms, 0, HOUR_MS), "5000",
	 "How long a Send from a standard iWARP peer waits for a receive to be posted."},
	{"multicast-rate", NUMBER(multicast_rate, 1, 1000000), "1000",
	 "The most multicast that a process sends, in megabits a second."},
	{"ignore-env", NAMES(ignore_env, "NAME[,NAME]"), "",
	 "Variables that start with ROI_ but belong to another program, by their full names."},
};

/* The place of `word` in a list with `separator` between its items, or -1. */
static int place_in_list(const char *list, char separator, const char *word, size_t length)
{
	for (int place = 0;; place++) {
		const char *end = strchrnul(list, separator);

		if ((size_t)(end - list) == length && !memcmp(list, word, length))
			return place;
		if (!*end)
			return -1;
		list = end + 1;
	}
}

static bool parse_choice(const struct setting *setting, const char *text, void *member)
{
	int32_t place = place_in_list(setting->words, '|', text, strlen(text));

	if (place >= 0)
		memcpy(member, &place, sizeof(place));
	return place >= 0;
}

static bool parse_switch(const struct setting *setting, const char *text, void *member)
{
	int32_t place;

	if (!parse_choice(setting, text, &place))
		return false;
	*(bool *)member = place == 0;
	return true;
}

/* Reads a decimal number within the setting's bounds. Returns what follows it, or NULL. */
static const char *read_number(const struct setting *setting, const char *text, int32_t *number)
{
	const char *digits = text + (*text == '-');
	char *end;

	if (*digits < '0' || *digits > '9')
		return NULL;
	long long value = strtoll(text, &end, 10);
	if (value < setting->min || value > setting->max)
		return NULL;
	*number = (int32_t)value;
	return end;
}

static bool parse_number(const struct setting *setting, const char *text, void *member)
{
	int32_t number;
	const char *rest = read_number(setting, text, &number);

	if (!rest || *rest)
		return false;
	memcpy(member, &number, sizeof(number));
	return true;
}

static bool parse_ports(const struct setting *setting, const char *text, void *member)
{
	int32_t first = 0, last = 0;

	if (strcmp(text, "any") != 0) {
		const char *rest = read_number(setting, text, &first);

		if (!rest || *rest != '-' || !parse_number(setting, rest + 1, &last) || last < first)
			return false;
	}
	*(struct port_range *)member = (struct port_range){(uint16_t)first, (uint16_t)last};
	return true;
}

static bool parse_names(const struct setting *setting, const char *text, void *member)
{
	(void)setting;
	if (*text && (place_in_list(text, ',', "", 0) >= 0 || strstr(text, ", ")))
		return false;
	*(const char **)member = text;
	return true;
}

static bool parse_text(const struct setting *setting, const char *text, void *member)
{
	(void)setting;
	*(const char **)member = text;
	return true;
}

static bool parse_faults(const struct setting *setting, const char *text, void *member)
{
	struct fault_spec spec;

	return !fault_spec_parse(text, &spec) && parse_text(setting, text, member);
}

static bool parse_nics(const struct setting *setting, const char *text, void *member)
{
	return !nics_check(text) && parse_text(setting, text, member);
}

static void describe_faults(const struct setting *setting, struct setting_text *phrase)
{
	(void)setting;
	snprintf(phrase->text, sizeof(phrase->text),
		 "rules of the form KIND[:KEY=VALUE,...] with ; between");
}

static void describe_choice(const struct setting *setting, struct setting_text *phrase)
{
	const char *last = strrchr(setting->words, '|');
	char *to = phrase->text;

	for (const char *from = setting->words; *from; from++) {
		if (*from == '|')
			to = stpcpy(to, from == last ? " or " : ", ");
		else
			*to++ = *from;
	}
	*to = '\0';
}

static void describe_number(const struct setting *setting, struct setting_text *phrase)
{
	snprintf(phrase->text, sizeof(phrase->text), "a whole number from %" PRId64 " to %" PRId64,
		 setting->min, setting->max);
}

static void describe_ports(const struct setting *setting, struct setting_text *phrase)
{
	snprintf(phrase->text, sizeof(phrase->text),
		 "any, or A-B with %" PRId64 " <= A <= B <= %" PRId64, setting->min, setting->max);
}

static void describe_names(const struct setting *setting, struct setting_text *phrase)
{
	snprintf(phrase->text, sizeof(phrase->text), "%s", setting->words);
}

static const struct setting_type choice_type = {parse_choice, describe_choice};
static const struct setting_type switch_type = {parse_switch, describe_choice};
static const struct setting_type bare_type = {parse_switch, describe_choice};
static const struct setting_type number_type = {parse_number, describe_number};
static const struct setting_type ports_type = {parse_ports, describe_ports};
static const struct setting_type names_type = {parse_names, describe_names};
static const struct setting_type text_type = {parse_text, describe_names};
static const struct setting_type faults_type = {parse_faults, describe_faults};
static const struct setting_type nics_type = {parse_nics, describe_names};

const struct setting *setting_at(size_t index)
{
	return index < COUNT_OF(table) ? &table[index] : NULL;
}

const struct setting *setting_named(const char *name)
{
	for (size_t i = 0; i < COUNT_OF(table); i++)
		if (!strcmp(table[i].name, name))
			return &table[i];
	return NULL;
}

/* Not toupper(), which follows the program's locale. */
static char variable_letter(char letter)
{
	if (letter >= 'a' && letter <= 'z')
		return (char)(letter - 'a' + 'A');
	return (char)(letter == '-' ? '_' : letter);
}

static bool alike(char a, char b)
{
	return variable_letter(a) == variable_letter(b);
}

/* Whether at most `edits` letters added, dropped, changed or swapped turn one name into the other. */
static bool within_edits(const char *a, const char *b, int edits)
{
	for (; *a && alike(*a, *b); a++)
		b++;
	if (!*a || !*b)
		return strlen(a) + strlen(b) <= (size_t)edits;
	if (!edits--)
		return false;
	return within_edits(a + 1, b, edits) || within_edits(a, b + 1, edits) ||
	       within_edits(a + 1, b + 1, edits) ||
	       (alike(a[0], b[1]) && alike(a[1], b[0]) && within_edits(a + 2, b + 2, edits));
}

const struct setting *setting_resembling(const char *name)
{
	for (int edits = 0; edits <= 3; edits++)
		for (size_t i = 0; i < COUNT_OF(table); i++) {
			/* A longer name may stray further, far enough to lose its unit. */
			int allowed = 1 + (int)strlen(table[i].name) / 7;

			if (edits <= allowed && within_edits(name, table[i].name, edits))
				return &table[i];
		}
	return NULL;
}

bool setting_is_bare(const struct setting *setting)
{
	return setting->type == &bare_type;
}

struct setting_text setting_variable(const struct setting *setting)
{
	struct setting_text variable = {PREFIX};

	for (size_t i = 0; setting->name[i]; i++)
		variable.text[PREFIX_LENGTH + i] = variable_letter(setting->name[i]);
	return variable;
}

struct setting_text setting_accepted(const struct setting *setting)
{
	struct setting_text phrase;

	setting->type->describe(setting, &phrase);
	return phrase;
}

static bool setting_accepts(const struct setting *setting, const char *value)
{
	struct settings scratch;

	return setting->type->parse(setting, value, (char *)&scratch + setting->offset);
}

const char *setting_objection(const struct setting *setting, const char *label, const char *value)
{
	if (setting_accepts(setting, value))
		return NULL;
	if (setting->type == &faults_type || setting->type == &nics_type)
		fail(ROI_BAD_SETTING, "%s must be %s: %s", label, setting_accepted(setting).text,
		     error_message());
	else
		fail(ROI_BAD_SETTING, "%s must be %s, not \"%.64s\"", label,
		     setting_accepted(setting).text, value);
	return error_message();
}

bool setting_needs_value(const struct setting *setting)
{
	return !strncmp(setting->name, "tls-", strlen("tls-"));
}

/* What settings_choose() was given. Under the lock, until they are in force. */
static char *chosen[COUNT_OF(table)];
static bool are_in_force;
static pthread_mutex_t choosing = PTHREAD_MUTEX_INITIALIZER;

const char *setting_given(const struct setting *setting)
{
	const char *value = chosen[setting - table];

	if (!value)
		value = secure_getenv(setting_variable(setting).text);
	return value && *value ? value : NULL;
}

bool settings_variable_is_stray(const char *entry)
{
	size_t length = strcspn(entry, "=");

	if (strncmp(entry, PREFIX, PREFIX_LENGTH) != 0)
		return false;
	for (size_t i = 0; i < COUNT_OF(table); i++)
		if (place_in_list(setting_variable(&table[i]).text, ',', entry, length) == 0)
			return false;
	const char *ignored = setting_given(setting_named("ignore-env"));
	return !ignored || place_in_list(ignored, ',', entry, length) < 0;
}

static struct settings current;
static char complaint[2 * CAUSE_SIZE]; /* the first thing found wrong */
static pthread_once_t loaded = PTHREAD_ONCE_INIT;

static void load_setting(const struct setting *setting)
{
	/* Only leak checkers read it, so without `volatile` the compiler would drop it. */
	static char *volatile copies[COUNT_OF(table)];
	void *member = (char *)&current + setting->offset;
	const char *given = setting_given(setting);

	setting->type->parse(setting, setting->initial, member);
	if (!given)
		return;
	/* Programs that set their process title write over the environment. */
	char *volatile *copy = &copies[setting - table];
	*copy = strdup(given);
	if (!setting->type->parse(setting, *copy ? *copy : given, member) && !*complaint)
		snprintf(complaint, sizeof(complaint), "%s",
			 setting_objection(setting, setting_variable(setting).text, given));
}

static void check_emptiness(const struct setting *setting)
{
	struct setting_text variable = setting_variable(setting);
	const char *value = secure_getenv(variable.text);

	if (value && !*value && setting_needs_value(setting) && !chosen[setting - table])
		snprintf(complaint, sizeof(complaint),
			 "%s is set but empty; give it a value, or unset it", variable.text);
}

static void check_spelling(const char *entry)
{
	char name[LONGEST_NAME];

	if (!settings_variable_is_stray(entry))
		return;
	snprintf(name, sizeof(name), "%.*s", (int)strcspn(entry, "="), entry);
	const struct setting *meant = setting_resembling(name + PREFIX_LENGTH);
	if (meant)
		snprintf(
			complaint, sizeof(complaint),
			"%s is not a setting; did you mean %.48s? If it is another program's variable, "
			"set ROI_IGNORE_ENV=%s",
			name, setting_variable(meant).text, name);
}

/* The settings that speak of devices must agree with the one that makes them. */
static void check_devices(void)
{
	struct fault_spec faults;
	struct nic_spec nic;

	for (unsigned i = 0; *current.interface && nics_at(current.nics, i, &nic); i++)
		if (*nic.interface &&
		    place_in_list(current.interface, ',', nic.interface, strlen(nic.interface)) < 0)
			snprintf(complaint, sizeof(complaint),
				 "ROI_NICS gives %s the interface %s, which ROI_INTERFACE leaves out",
				 nic.name, nic.interface);
	fault_spec_parse(current.fault, &faults);
	for (const struct fault_rule *rule = faults.rules; rule < faults.rules + faults.count; rule++)
		if (rule->device && nics_find(current.nics, rule->device, rule->device_length) < 0)
			snprintf(complaint, sizeof(complaint),
				 "ROI_FAULT names the device %.*s, which is not among those of "
				 "ROI_NICS: %.200s",
				 (int)MIN(rule->device_length, (size_t)ROI_NAME_SIZE), rule->device,
				 current.nics);
}

static void load(void)
{
	int saved_errno = errno;

	pthread_mutex_lock(&choosing);
	are_in_force = true;
	pthread_mutex_unlock(&choosing);
	for (size_t i = 0; i < COUNT_OF(table); i++)
		load_setting(&table[i]);
	for (size_t i = 0; i < COUNT_OF(table) && !*complaint; i++)
		check_emptiness(&table[i]);
	for (char **entry = environ; entry && *entry && !*complaint; entry++)
		check_spelling(*entry);
	if (!*complaint)
		check_devices();
	errno = saved_errno;
}

const struct settings *settings(void)
{
	pthread_once(&loaded, load);
	return &current;
}

static roi_status store_choice(const struct setting *setting, const char *value)
{
	char **choice = &chosen[setting - table];

	if (*choice && !strcmp(*choice, value))
		return ROI_OK;
	if (are_in_force)
		return fail(ROI_BAD_STATE, "the settings are in force: give %s before the first attach",
			    setting->name);

	char *copy = strdup(value);

	if (!copy)
		return fail(ROI_NO_RESOURCES, "out of memory for a setting");
	free(*choice);
	*choice = copy;
	return ROI_OK;
}

roi_status settings_choose(const char *name, const char *value)
{
	const struct setting *setting = setting_named(name),
			     *meant = setting ? NULL : setting_resembling(name);

	if (meant)
		return fail(ROI_BAD_SETTING, "\"%.64s\" is not a setting; did you mean %s?", name,
			    meant->name);
	if (!setting)
		return fail(ROI_BAD_SETTING, "\"%.64s\" is not a setting", name);
	if (!*value && setting_needs_value(setting))
		return fail(ROI_BAD_SETTING, "%s needs a value", name);
	if (*value && setting_objection(setting, name, value))
		return ROI_BAD_SETTING;
	pthread_mutex_lock(&choosing);
	roi_status status = store_choice(setting, value);
	pthread_mutex_unlock(&choosing);
	return status;
}

void settings_adopt(const struct settings *others)
{
	settings();
	current = *others;
}

bool settings_want_tls(void)
{
	const struct settings *all = settings();

	return *all->tls_ca || *all->tls_cert || *all->tls_key || *all->tls_names;
}

roi_status settings_load(void)
{
	settings();
	return *complaint ? fail(ROI_BAD_SETTING, "%s", complaint) : ROI_OK;
}
