/* The checker's entry points, and what it does at exit. */
#include "base/error.h"
#include "base/settings.h"
#include "check/records.h"

#include <execinfo.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { EXIT_FINDINGS = 66 };

/* So that the verbs face, which sees the same refusal next, does not report it again. */
static __thread char reported_cause[CAUSE_SIZE];

void report_misuse(roi_status status, const char *kind, const struct stack *stack)
{
	if (status != ROI_INVALID && status != ROI_BAD_STATE && status != ROI_LIMIT)
		return;
	snprintf(reported_cause, sizeof(reported_cause), "%s", roi_last_error());
	records_lock();
	report(ERROR(kind, {"called", stack}), "%s", reported_cause);
	records_unlock();
}

static void found(bool is_error, const char *kind, const char *text)
{
	struct finding finding = {
		is_error ? GRADE_ERROR : GRADE_WARNING, kind, {{"called", stack_here()}}};

	records_lock();
	report(&finding, "%s", text);
	records_unlock();
}

static void refused(const char *verb, const char *cause)
{
	char text[2 * CAUSE_SIZE];

	snprintf(text, sizeof(text), "%s: %s", verb, cause);
	if (strcmp(cause, reported_cause) != 0)
		found(false, "refused", text);
}

static void overflowed(roi_cq *handle)
{
	const struct completion_queue *cq = RECORD(handle);

	records_lock();
	report(ERROR("cq-too-small", {"completion queue created", cq->record.created}),
	       "a completion queue of %u entries has overflowed, and completions are lost",
	       cq->entries);
	records_unlock();
}

static void denied(roi_qp *handle, uint32_t key, const char *operation, const char *cause)
{
	const struct queue_pair *qp = RECORD(handle);
	struct finding finding = {.grade = GRADE_ERROR, .kind = "access-denied"};

	records_lock();
	finding_add_key(&finding, qp->name.driver, key);
	finding_add_place(&finding, "queue pair created", qp->record.created);
	report(&finding, "queue pair %#x refused the peer's %s: %s", qp->name.number, operation, cause);
	records_unlock();
}

static void overdue(roi_qp *handle, const char *awaited)
{
	const struct queue_pair *qp = RECORD(handle);

	records_lock();
	report(WARNING("timeout", {"queue pair created", qp->record.created}),
	       "an adapter would have given up on a request of queue pair %#x, which waited for %s",
	       qp->name.number, awaited);
	records_unlock();
}

/* For the objects that can only leak. */
static roi_status note_creation(roi_status status, const void *handle, const char *noun)
{
	if (status)
		return status;

	const struct stack *stack = stack_here();

	records_lock();
	record_create(handle, sizeof(struct record), noun, stack);
	records_unlock();
	return ROI_OK;
}

#define PLAIN_OBJECT(type, noun, parameters, ...)                                                \
	static roi_status type##_create parameters                                               \
	{                                                                                        \
		return note_creation(DRIVER(handle)->type##_create(handle, __VA_ARGS__), handle, \
				     noun);                                                      \
	}                                                                                        \
                                                                                                 \
	static void type##_destroy(roi_##type *handle)                                           \
	{                                                                                        \
		DRIVER(handle)->type##_destroy(handle);                                          \
		record_destroy(RECORD(handle));                                                  \
	}

/* clang-format off */
PLAIN_OBJECT(pd, "a protection domain", (roi_pd *handle, roi_device *device), device)
PLAIN_OBJECT(xrcd, "an XRC domain", (roi_xrcd *handle, roi_device *device), device)
PLAIN_OBJECT(ah, "an address handle", (roi_ah *handle, roi_pd *pd, const roi_route *route), pd, route)
PLAIN_OBJECT(mw, "a memory window", (roi_mw *handle, roi_pd *pd, roi_mw_type type, uint32_t *key),
	     pd, type, key)

static roi_status ah_check_and_create(roi_ah *handle, roi_pd *pd, const roi_route *route)
/* clang-format on */
{
	limits_check_route(route);
	return ah_create(handle, pd, route);
}

static void wrap(roi_driver_ops *ops)
{
	ops->pd_create = pd_create;
	ops->pd_destroy = pd_destroy;
	ops->xrcd_create = xrcd_create;
	ops->xrcd_destroy = xrcd_destroy;
	ops->ah_create = ah_check_and_create;
	ops->ah_destroy = ah_destroy;
	ops->mw_create = mw_create;
	ops->mw_destroy = mw_destroy;
	regions_wrap(ops);
	completions_wrap(ops);
	queues_wrap(ops);
	requests_wrap(ops);
	limits_wrap(ops);
}

static void start(const struct checker_host *given)
{
	void *frame;

	/* The first call loads the unwinder, which must not happen inside free(). */
	backtrace(&frame, 1);
	host = *given;
	settings_adopt(host.settings());
	records_start();
	pthread_atfork(NULL, NULL, records_start);
	release_start();
	cm_events_start();
}

static void conclude(int status, void *unused)
{
	(void)unused;
	/* A signal handler has called exit() in the middle of an entry. */
	if (records_lock_is_mine())
		return;
	records_lock();
	report_leaks();
	bool fails = findings_summarise();
	records_unlock();
	if (fails && !status) {
		fflush(NULL);
		_exit(EXIT_FINDINGS);
	}
}

/* A handler added now runs after every destructor, so what those release is no leak. */
__attribute__((destructor)) static void before_exit(void)
{
	if (host.driver_of && on_exit(conclude, NULL))
		conclude(0, NULL);
}

__attribute__((visibility("default"))) const struct checker roi_checker = {
	.start = start,
	.wrap = wrap,
	.overflowed = overflowed,
	.denied = denied,
	.sending = source_sending,
	.overdue = overdue,
	.refused = refused,
	.found = found,
};
