/* The module's entry, and its way to the parts of base/ that live in libroi. */
#include "link/module.h"
#include "link/sctp/sctp.h"

static const struct link_services *libroi;
atomic_bool log_may_debug = true; /* so log_debug() always asks libroi */

/* clang-format off */
void actor_unref(struct actor *actor) { libroi->actor_unref(actor); }
void actor_ref(struct actor *actor) { libroi->actor_ref(actor); }
void actor_init(struct actor *actor, const struct actor_ops *ops, struct roi_loop *loop)
	{ libroi->actor_init(actor, ops, loop); }
void actor_kick(struct actor *actor) { libroi->actor_kick(actor); }
void actor_stop(struct actor *actor) { libroi->actor_stop(actor); }
void actor_wake_by(struct actor *actor, uint64_t deadline) { libroi->actor_wake_by(actor, deadline); }
int actor_watch(struct actor *actor, int fd, uint32_t events)
	{ return libroi->actor_watch(actor, fd, events); }
const char *error_message(void) { return libroi->error_message(); }
void fd_close(int fd) { libroi->fd_close(fd); }
struct fd_use fd_acquire(int fd) { return libroi->fd_acquire(fd); }
void fd_note_watch(int fd, int epoll, uint32_t events) { libroi->fd_note_watch(fd, epoll, events); }
bool fd_own_begin(void) { return libroi->fd_own_begin(); }
int fd_own_end(int fd) { return libroi->fd_own_end(fd); }
void fd_release(struct fd_use use) { libroi->fd_release(use); }
void leaving_add(leaving_step *step) { libroi->leaving_add(step); }
bool log_enabled(enum log_level level) { return libroi->log_enabled(level); }
struct roi_loop *loop_create(const char *thread_name, const cpu_set_t *cpus)
	{ return libroi->loop_create(thread_name, cpus); }
int loop_start(struct roi_loop *loop) { return libroi->loop_start(loop); }
void netns_keep_to_host(roi_zone zone, int fd) { libroi->netns_keep_to_host(zone, fd); }
int netns_socket(roi_zone zone, int domain, int type, int protocol)
	{ return libroi->netns_socket(zone, domain, type, protocol); }
const struct settings *settings(void) { return libroi->settings(); }
void stack_call_deep(void (*function)(void *), void *argument)
	{ libroi->stack_call_deep(function, argument); }
void stack_vformat(char *text, size_t size, const char *format, va_list arguments)
	{ libroi->stack_vformat(text, size, format, arguments); }
roi_status status_from_errno(int error) { return libroi->status_from_errno(error); }
int thread_call(void *(*main)(void *), void *argument) { return libroi->thread_call(main, argument); }
bool valgrind_is_watching(void) { return libroi->valgrind_is_watching(); }
long valgrind_run_unchecked(const struct system_call *call)
	{ return libroi->valgrind_run_unchecked(call); }
/* clang-format on */

roi_status fail(roi_status status, const char *format, ...)
{
	char text[CAUSE_SIZE];

	FORMAT_INTO(text, format);
	return libroi->fail(status, "%s", text);
}

roi_status fail_errno(int error, const char *format, ...)
{
	char text[CAUSE_SIZE];

	FORMAT_INTO(text, format);
	return libroi->fail_errno(error, "%s", text);
}

void log_write(enum log_level level, const char *format, ...)
{
	char text[2 * CAUSE_SIZE];

	FORMAT_INTO(text, format);
	libroi->log_write(level, "%s", text);
}

static const struct link_transport *start(const struct link_services *services)
{
	libroi = services;
	return transport_start();
}

__attribute__((visibility("default"))) const struct link_module roi_link_module = {ROI_VERSION, start};
