/* Notifiers: one descriptor for the notifications of many completion queues. */
#include "base/clock.h"
#include "base/fd.h"
#include "base/mutex.h"
#include "framework/objects/handles.h"

#include <poll.h>
#include <signal.h>

#define HANDLERS_AGE (100 * MILLISECOND)

roi_status roi_notifier_create(roi_device *device, roi_notifier **notifier)
{
	roi_notifier *made;

	TRY(object_check(device, KIND_DEVICE));
	CHECK_GIVEN(notifier);
	TRY(object_create(&made, sizeof(*made), KIND_NOTIFIER, device));
	pthread_mutex_init(&made->lock, NULL);
	sem_init(&made->wake, 0, 0);
	list_init(&made->ready);
	return object_finish(notifier, &made->object, doorbell_open(&made->doorbell));
}

roi_status roi_notifier_destroy(roi_notifier *notifier)
{
	if (object_is_inherited(notifier))
		return ROI_OK;
	TRY(object_check_unused(notifier, KIND_NOTIFIER));
	fd_close(notifier->doorbell.fd);
	sem_destroy(&notifier->wake);
	pthread_mutex_destroy(&notifier->lock);
	object_destroy(&notifier->object);
	return ROI_OK;
}

int roi_notifier_fd(roi_notifier *notifier)
{
	return object_check(notifier, KIND_NOTIFIER) ? -1 : fd_number(notifier->doorbell.fd);
}

/* The notifier for which this thread is moving traffic. */
static _Thread_local roi_notifier *taking __attribute__((tls_model("initial-exec")));

void notifier_post(roi_notifier *notifier, roi_cq *cq)
{
	pthread_mutex_lock(&notifier->lock);
	if (cq->untaken++ == 0)
		list_append(&notifier->ready, &cq->ready);
	/* This thread takes it next, so the descriptor need never show it. */
	if (taking == notifier && notifier->ready.next == notifier->ready.prev && cq->untaken == 1) {
		taking = NULL;
		pthread_mutex_unlock(&notifier->lock);
		return;
	}
	doorbell_raise(&notifier->doorbell);
	bool wakes = notifier->sleepers > 0;
	notifier->sleepers -= wakes;
	pthread_mutex_unlock(&notifier->lock);
	doorbell_ring(&notifier->doorbell);
	if (wakes)
		sem_post(&notifier->wake);
}

/* A queue with more to give goes to the back, so that none starves the others. */
static void set_untaken(roi_notifier *notifier, roi_cq *cq, uint64_t untaken)
{
	ASSERT_LOCKED(&notifier->lock);
	list_remove(&cq->ready);
	cq->untaken = untaken;
	if (untaken)
		list_append(&notifier->ready, &cq->ready);
	if (list_is_empty(&notifier->ready))
		doorbell_lower(&notifier->doorbell);
}

void notifier_forget(roi_notifier *notifier, roi_cq *cq)
{
	pthread_mutex_lock(&notifier->lock);
	set_untaken(notifier, cq, 0);
	pthread_mutex_unlock(&notifier->lock);
}

static bool take(roi_notifier *notifier, bool will_sleep, roi_cq **cq, void **context)
{
	pthread_mutex_lock(&notifier->lock);
	roi_cq *first = LIST_FIRST_OF(&notifier->ready, roi_cq, ready);
	if (first) {
		set_untaken(notifier, first, first->untaken - 1);
		if (cq)
			*cq = first;
		if (context)
			*context = first->attr.context;
	} else {
		notifier->sleepers += will_sleep;
	}
	pthread_mutex_unlock(&notifier->lock);
	return first != NULL;
}

/* Unlike poll(), a semaphore goes on waiting after a signal handler that has SA_RESTART. */
static roi_status sleep_until_woken(roi_notifier *notifier)
{
	if (sem_wait(&notifier->wake) < 0)
		return fail(ROI_INTERRUPTED, "a signal came before any notification");
	return ROI_OK;
}

static roi_status move_traffic(roi_notifier *notifier, uint64_t deadline)
{
	struct pollfd readable = {fd_number(notifier->doorbell.fd), POLLIN, 0};
	uint64_t now = deadline ? clock_now() : 0;

	taking = notifier;

	roi_status status =
		roi_progress(&readable, 1, deadline ? MAX(deadline, now) - now : UINT64_MAX);

	taking = NULL;
	return status;
}

enum { SOME_INTERRUPT = 1 << 0, SOME_RESTART = 1 << 1 };

/* Which kinds of signal handler the program has. Finding out takes a system call for each signal. */
static unsigned kinds_of_handler(uint64_t greatest_age)
{
	static _Thread_local struct {
		unsigned kinds;
		uint64_t at;
	} seen __attribute__((tls_model("initial-exec")));
	struct sigaction action;
	uint64_t now = clock_now();

	if (seen.at && now - seen.at < greatest_age)
		return seen.kinds;
	seen.kinds = 0;
	seen.at = now;
	for (int number = 1; number < NSIG; number++)
		if (number != SIGSEGV && number != SIGBUS && number != SIGILL && number != SIGFPE &&
		    number != SIGABRT && !sigaction(number, NULL, &action) &&
		    action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN)
			seen.kinds |= action.sa_flags & SA_RESTART ? SOME_RESTART : SOME_INTERRUPT;
	return seen.kinds;
}

roi_status roi_notifier_get(roi_notifier *notifier, int timeout_ms, roi_cq **cq, void **context)
{
	uint64_t deadline = deadline_after(timeout_ms);

	TRY(object_check(notifier, KIND_NOTIFIER));

	/* Moving traffic ends at any handler, and does not say whose it was. So with both kinds, only
	 * the semaphore will do. */
	bool moves = timeout_ms &&
		     (deadline || kinds_of_handler(HANDLERS_AGE) != (SOME_INTERRUPT | SOME_RESTART));

	for (roi_status moved = ROI_OK; moves && moved == ROI_OK;) {
		if (take(notifier, false, cq, context))
			return ROI_OK;
		moved = move_traffic(notifier, deadline);
		if (moved == ROI_INTERRUPTED && (deadline || (kinds_of_handler(0) & SOME_INTERRUPT)))
			return take(notifier, false, cq, context)
				       ? ROI_OK
				       : fail(moved, "a signal came before any notification");
	}
	while (!take(notifier, !deadline, cq, context))
		TRY(deadline ? doorbell_wait(&notifier->doorbell, deadline, "notification")
			     : sleep_until_woken(notifier));
	return ROI_OK;
}
