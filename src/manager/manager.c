/* The manager's main thread: it follows signals, the policy and the election, and tells the server. */
#include "manager/manager.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/netlink.h"
#include "base/settings.h"
#include "fabric/endpoint.h"
#include "manager/cluster.h"
#include "manager/policy_file.h"
#include "manager/server.h"
#include "stream/tls.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

enum { EXIT_USAGE = 2, LINE_SIZE = 1024, TICK_MS = 250 };

#define BARRED "the policy bars this host from being master"

struct manager {
	union address address;
	struct policy *policy;
	struct policy_file file;
	bool barred;
	char role[LINE_SIZE]; /* as last announced */

	/* With etcd. */
	struct cluster cluster;
	struct text offered; /* the file's last good text */
	bool must_store;     /* it is to replace the stored policy */
	bool cannot_store;   /* and has said so */
	bool has_policy;     /* the one in force is not just the default */
	int64_t revision;    /* of the stored policy that was last read */
};

static void say(FILE *to, const char *format, ...) PRINTF_LIKE(2);

/* These lines are few, so unlike the log's they are never held back. */
static void say(FILE *to, const char *format, ...)
{
	char text[LINE_SIZE], escaped[LINE_SIZE];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof text, format, arguments);
	va_end(arguments);
	log_escape(escaped, sizeof escaped, text);
	fprintf(to, "%s%s\n", to == stderr ? "roi: " : "", escaped);
	fflush(to);
}

static const char *why_unfit(const struct manager *manager)
{
	/* The default would open every partition. */
	if (manager->revision && !manager->has_policy)
		return "the stored policy is faulty";
	return manager->barred ? BARRED : NULL;
}

static void announce_role(struct manager *manager, const char *why_standby)
{
	char role[LINE_SIZE] = "master";

	if (!server_is_master())
		snprintf(role, sizeof role, "standby: %s", why_standby);
	/* Only these reasons: the others may hold etcd's URLs, which are not for every client. */
	server_explain(why_unfit(manager));
	if (strcmp(role, manager->role) != 0)
		say(stdout, "%s", role);
	memcpy(manager->role, role, sizeof role);
}

/* The policy */

/* The host is known by the address that it listens on, and unless that is loopback, by its others. */
static bool is_barred(const struct manager *manager)
{
	struct fabric_node host = {.host = "this host"};
	struct network network;

	if (!address_is_wildcard(&manager->address))
		host.gids[host.gid_count++] = address_gid(&manager->address);
	if (!address_is_loopback(&manager->address) && !network_read(0, &network)) {
		for (size_t i = 0; i < network.address_count && host.gid_count < FABRIC_MAX_GIDS; i++)
			if (!address_is_loopback(&network.addresses[i].address))
				host.gids[host.gid_count++] =
					address_gid(&network.addresses[i].address);
		network_free(&network);
	}
	return policy_share(manager->policy, &host).manager_barred;
}

static struct policy *parse_policy(const struct manager *manager, const struct text *text,
				   const char *source)
{
	struct policy_fault fault;
	struct policy *policy = policy_parse(text->bytes, text->length, &fault);
	const char *sequel = manager->has_policy ? "; the last good policy stays" : "";

	if (!policy && fault.line)
		say(stderr, "%s, line %u: %s%s", source, fault.line, fault.cause, sequel);
	else if (!policy)
		say(stderr, "%s: %s%s", source, fault.cause, sequel);
	else if (policy_names_identities(policy) && !settings_want_tls())
		say(stderr, "warning: %s names identities, which match no node without --tls-cert",
		    source);
	return policy;
}

static struct policy *parse_file(const struct manager *manager)
{
	const struct policy_file *file = &manager->file;

	if (file->text.bytes)
		return parse_policy(manager, &file->text, file->path);
	say(stderr, "cannot read the policy %s: %s%s", file->path, strerror(file->error),
	    manager->has_policy ? "; the last good policy stays" : "");
	return NULL;
}

static void adopt(struct manager *manager, struct policy *policy, const char *source)
{
	server_set_policy(policy);
	free(manager->policy);
	manager->policy = policy;
	manager->has_policy = true;
	manager->barred = is_barred(manager);
	if (manager->barred)
		server_stand_by();
	say(stdout, "policy loaded from %s", source);
}

static bool offer_file(struct manager *manager)
{
	const struct text *text = &manager->file.text;
	struct text copy = {malloc(text->length), text->length};

	if (!copy.bytes) {
		say(stderr, "out of memory for the policy");
		return false;
	}
	memcpy(copy.bytes, text->bytes, text->length);
	text_move(&manager->offered, &copy);
	return true;
}

/* With etcd the policy takes effect when it is read back, as it does for the other managers. */
static void reload_file(struct manager *manager)
{
	struct policy *policy = parse_file(manager);

	if (policy && manager->cluster.etcd) {
		manager->must_store |= offer_file(manager);
		free(policy);
	} else if (policy) {
		adopt(manager, policy, manager->file.path);
	}
}

static bool load_stored_policy(struct manager *manager)
{
	static const char source[] = "etcd's " CLUSTER_POLICY_KEY;
	bool is_first = !manager->revision;
	struct text text;

	if (!cluster_load_policy(&manager->cluster, &text, &manager->revision))
		return false;
	if (is_first && manager->offered.bytes && !text_equals(&text, &manager->offered))
		say(stderr, "warning: %s differs from %s, which stays; SIGHUP stores the file",
		    manager->file.path, source);

	struct policy *policy = parse_policy(manager, &text, source);

	if (policy)
		adopt(manager, policy, source);
	free(text.bytes);
	return true;
}

/* The election */

/* An etcd that is full refuses this and still renews leases, so a failure must not end the term. */
static bool store_policy(struct manager *manager)
{
	bool stored = cluster_store_policy(&manager->cluster, &manager->offered, manager->must_store);

	if (!stored && !manager->cannot_store)
		say(stderr, "warning: cannot store the policy, and will keep trying: %s",
		    error_message());
	manager->cannot_store = !stored;
	manager->must_store &= !stored;
	return stored;
}

/* False if etcd failed. */
static bool catch_up(struct manager *manager, struct cluster_view *view)
{
	struct cluster *cluster = &manager->cluster;

	if (!cluster_survey(cluster, view))
		return false;
	if ((manager->must_store || (manager->offered.bytes && !view->policy_revision)) &&
	    store_policy(manager))
		return load_stored_policy(manager);
	return !view->policy_revision || view->policy_revision == manager->revision ||
	       load_stored_policy(manager);
}

/* Returns why it is a standby, in case it is one. */
static const char *take_part(struct manager *manager)
{
	struct cluster *cluster = &manager->cluster;
	struct cluster_view view;

	if (!catch_up(manager, &view))
		return error_message();

	const char *unfit = why_unfit(manager);

	if (!unfit && !view.master_lease) {
		server_stand_by();
		if (!cluster_campaign(cluster, address_text(&manager->address).text) ||
		    !catch_up(manager, &view))
			return error_message();
		unfit = why_unfit(manager);
	}
	if (!unfit && cluster->lease && view.master_lease == cluster->lease) {
		if (!cluster_term_has_begun(cluster))
			return "the last master may still be answering";
		server_lead_until(cluster->lease_end);
		return "etcd is too slow to renew the lease";
	}
	server_stand_by();
	cluster_resign(cluster);
	return unfit ? unfit : "another manager is master";
}

static const char *lead_alone(const struct manager *manager)
{
	if (!manager->barred)
		server_lead_until(UINT64_MAX);
	return BARRED;
}

/* Starting and ending */

static int give_up(roi_status status)
{
	say(stderr, "%s", error_message());
	return status == ROI_INVALID ? EXIT_USAGE : EXIT_FAILURE;
}

static bool read_first_policy(struct manager *manager)
{
	if (!manager->file.path) {
		if (!(manager->policy = policy_default()))
			say(stderr, "out of memory for the policy");
		return manager->policy != NULL;
	}
	policy_file_read(&manager->file);
	manager->policy = parse_file(manager);
	manager->has_policy = true;
	return manager->policy && offer_file(manager);
}

static int start(struct manager *manager, const struct manager_options *options)
{
	struct fabric_endpoints endpoints;
	roi_status status;

	if (strchr(options->listen, ','))
		return give_up(fail(ROI_INVALID, "--listen takes one address; [::] stands for all"));
	if ((status = tls_start()) || (status = fabric_resolve(options->listen, &endpoints)) ||
	    (options->etcd && (status = etcd_open(options->etcd, &manager->cluster.etcd))))
		return give_up(status);
	tls_warn_of_doubts();
	if (!read_first_policy(manager))
		return EXIT_FAILURE;
	manager->address = endpoints.addresses[0];
	manager->barred = is_barred(manager);
	if ((status = server_start(&manager->address, manager->policy,
				   !options->etcd && !manager->barred)))
		return give_up(status);
	say(stdout, "listening on %s", address_text(&manager->address).text);
	return EXIT_SUCCESS;
}

static void serve_until_told(struct manager *manager, const sigset_t *signals)
{
	static const struct timespec tick = {.tv_nsec = TICK_MS * MILLISECOND};

	for (int signal = 0; signal != SIGINT && signal != SIGTERM;
	     signal = sigtimedwait(signals, NULL, &tick)) {
		if (manager->file.path && signal == SIGHUP)
			policy_file_read(&manager->file);
		if (manager->file.path && (signal == SIGHUP || policy_file_poll(&manager->file)))
			reload_file(manager);
		announce_role(manager,
			      manager->cluster.etcd ? take_part(manager) : lead_alone(manager));
	}
	server_stand_by();
	cluster_resign(&manager->cluster);
}

int roi_manager_main(const struct manager_options *options)
{
	struct manager manager = {.file.path = options->policy};
	sigset_t signals;

	sigemptyset(&signals);
	sigaddset(&signals, SIGHUP);
	sigaddset(&signals, SIGINT);
	sigaddset(&signals, SIGTERM);
	sigprocmask(SIG_BLOCK, &signals, NULL);
	signal(SIGPIPE, SIG_IGN);

	int status = start(&manager, options);

	/* The server's thread reads the policy for as long as the process lasts. */
	if (status)
		free(manager.policy);
	else
		serve_until_told(&manager, &signals);
	if (manager.cluster.etcd)
		etcd_close(manager.cluster.etcd);
	policy_file_close(&manager.file);
	free(manager.offered.bytes);
	return status;
}
