/* What libroi and the verbs face know of the module behind the check setting. */
#pragma once

#include <roi/driver.h>

#define CHECKER_SYMBOL "roi_checker"

/* What the framework keeps for the checker behind each handle. */
struct checker_host {
	const roi_driver_ops *(*driver_of)(const void *handle);
	void **(*record_of)(const void *handle);
	const struct settings *(*settings)(void);
};

/* None of these calls into a driver, so a driver may hold its locks. */
struct checker {
	/* Before any other, and once: a child of fork() forgets its records by itself. */
	void (*start)(const struct checker_host *host);
	void (*wrap)(roi_driver_ops *ops);
	void (*overflowed)(roi_cq *cq);
	/* The queue pair has refused a peer's access under `key`. */
	void (*denied)(roi_qp *qp, uint32_t key, const char *operation, const char *cause);
	/* The device is about to read a request's buffers, perhaps again. `message` counts as
	 * `messages_sent` does. */
	void (*sending)(roi_qp *qp, uint64_t message, uint64_t id);
	/* A request has waited for longer than an adapter would have let it. */
	void (*overdue)(roi_qp *qp, const char *awaited);
	/* These two are findings at the caller's stack. */
	void (*refused)(const char *verb, const char *cause);
	void (*found)(bool is_error, const char *kind, const char *text);
};

/* NULL unless checking. Each shared object has its own copy of the pointer. */
extern const struct checker *checker;
