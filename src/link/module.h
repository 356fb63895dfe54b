/* A transport in a module of its own, under lib/roi. Both sides are of one build. */
#pragma once

#include "base/fd.h"
#include "base/guest/leaving.h"
#include "base/log.h"
#include "base/netns.h"
#include "base/settings.h"
#include "base/stack.h"
#include "base/valgrind.h"
#include "link/transport.h"

/* The calls that have state in libroi, which exports none of them. */
#define LINK_SERVICES(X)        \
	X(actor_unref)          \
	X(actor_ref)            \
	X(actor_init)           \
	X(actor_kick)           \
	X(actor_stop)           \
	X(actor_wake_by)        \
	X(actor_watch)          \
	X(error_message)        \
	X(fail)                 \
	X(fail_errno)           \
	X(fd_close)             \
	X(fd_acquire)           \
	X(fd_note_watch)        \
	X(fd_own_begin)         \
	X(fd_own_end)           \
	X(fd_release)           \
	X(leaving_add)          \
	X(log_enabled)          \
	X(log_write)            \
	X(loop_create)          \
	X(loop_start)           \
	X(netns_keep_to_host)   \
	X(netns_socket)         \
	X(settings)             \
	X(stack_call_deep)      \
	X(stack_vformat)        \
	X(status_from_errno)    \
	X(thread_call)          \
	X(valgrind_is_watching) \
	X(valgrind_run_unchecked)

struct link_services {
#define MEMBER(name) __typeof__(name) *(name);
	LINK_SERVICES(MEMBER)
#undef MEMBER
};

/* What a module exports, as roi_link_module. */
struct link_module {
	const char *version;
	const struct link_transport *(*start)(const struct link_services *services);
};
