/* What the parts of `roi cluster` share.
 *
 *   roi cluster           outside; passes on signals and the status
 *     init                process 1 of new user, pid, mount and network namespaces; has the switches
 *       a keeper each     holds a host's network, mount, UTS and IPC namespaces, and writes its sysfs
 *       COMMAND           enters node1's
 *
 * The kernel ends them all when init ends, and ends init with the outermost. Every file is in a tmpfs
 * that only they see. A call that returns an int gives an exit status, having complained if it is not
 * 0.
 */
#pragma once

#include "base/cluster.h"
#include "base/nics.h"
#include "base/util.h"

#include <netinet/in.h>

enum { MAX_HOSTS = 128, MAX_RAILS = 8 };

/* Network 0 is for launchers, and has no device. Rail R is network R + 1. */
enum { MANAGEMENT = 0, FIRST_RAIL = 1 };

struct plan {
	uint32_t hosts, networks;
	struct nic_spec on[FIRST_RAIL + MAX_RAILS]; /* each network's device and interface */
	pid_t keepers[MAX_HOSTS + 1];		    /* hosts count from 1 */
};

#define HOST_NAME "node%u"
#define PLAN_FILE CLUSTER_DIRECTORY "/plan"
#define ENVIRONMENT_FILE CLUSTER_DIRECTORY "/environment"
/* What the stand-in for ssh asks of `roi cluster`. */
#define REMOTE_SHELL_VERB "remote-shell"

/* start.c */
int cluster_run(struct plan *plan, char **command);

/* refusal.c. Says that a step failed with errno, and what would let a user make namespaces. */
int explain_refusal(const char *step);

/* files.c */

/* Returns 0 or an errno, as do the next two. */
int write_file(const char *path, mode_t mode, const char *format, ...) PRINTF_LIKE(3);
int mount_over(const char *target, const char *source);

/* Puts a tmpfs over a directory, with the same entries, so that more can be made there. */
int make_extensible(const char *directory);

/* Makes CLUSTER_DIRECTORY with what all hosts share, and has PATH lead there. */
int make_shared_files(const struct plan *plan);

/* network.c */

struct in_addr address_of(unsigned host, unsigned network);

/* 0 if it is none of theirs. */
unsigned host_at(const struct plan *plan, struct in_addr address);

int make_switches(const struct plan *plan);

/* From init's network namespace, moves the caller to a new one with all of the host's links. */
int connect_host(const struct plan *plan, unsigned host);

/* Returns once the host has seen the change, and leaves the caller in its network namespace. */
int set_cable(const struct plan *plan, unsigned host, unsigned network, bool plugged);

/* host.c. The keeper's life. It writes a byte to `ready` and closes it, or returns. */
int keep_host(const struct plan *plan, unsigned host, int ready);

/* sysfs.c. Brings the host's real files up to date. Returns 0 or an errno. */
int mirror_sysfs(sysfs_tour *tour);

/* inside.c */

/* Becomes the command, on that host. */
int run_on_host(const struct plan *plan, unsigned host, char **command);

/* The verbs for use within a cluster. Each takes the words after its own. */
int inside_exec(char **words);
int inside_cut(char **words);
int inside_mend(char **words);
int inside_remote_shell(char **words);

/* summary.c */
void print_summary(const struct plan *plan);
