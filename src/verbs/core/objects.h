/* The face's objects. Each holds the structure that the program sees.
 *
 * One mutex, face_lock, guards every list and count here. The data path never takes it. The event
 * handler does, so nothing of libroi's is destroyed under it. */
#pragma once

#include "base/list.h"
#include "base/lock.h"
#include "verbs/core/face.h"

#include <infiniband/verbs.h>
#include <semaphore.h>

/* Exports a function under a name that the installed header may lack, or may define as a macro. */
#define SYMBOL(name) __asm__(#name) EXPORT

/* For assertions that a value of one interface means the same in the other. */
#define SAME(a, b) ((int)(a) == (int)(b))

enum {
	REMOTE_ACCESS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC |
			FLUSH_ACCESS,
};
enum { DEVICE_MEMORY_SIZE = 4 << 20, OBJECT_PARENTS = 4 };

/* In the order in which a closing context destroys them. */
enum object_kind {
	KIND_QP,
	KIND_AH,
	KIND_MW,
	KIND_SRQ,
	KIND_MR,
	KIND_CQ,
	KIND_XRCD,
	KIND_DM,
	KIND_PARENT_DOMAIN,
	KIND_TD,
	KIND_PD,
	KINDS
};

struct context {
	struct verbs_context verbs;
	unsigned generation;
	bool closing;
	struct list link;
	struct list objects[KINDS];
	struct list events;
	atomic_uint holders; /* the program, and each thread that waits for an event */
	unsigned event_waiters;
	sem_t event_posted;
};

struct object {
	struct context *context;
	struct list link;
	unsigned generation;
	unsigned users;		 /* objects that stand on this one */
	unsigned unacknowledged; /* asynchronous events that the program holds */
	bool retired, destroyed;
	pthread_t event_taker; /* of the latest */
	struct object *parents[OBJECT_PARENTS];
};

struct pd {
	struct ibv_pd ibv;
	struct object object;
	roi_pd *handle;
	atomic_int datagram_qps;
	/* Of a parent domain, which has no handle of its own. */
	struct pd *base;
};

struct td {
	struct ibv_td ibv;
	struct object object;
};

struct dm {
	struct ibv_dm ibv;
	struct object object;
	uint8_t *bytes;
	size_t length;
};

struct mr {
	struct ibv_mr ibv;
	struct object object;
	roi_mr *handle;
	unsigned access;
	uint64_t iova;
	struct dm *dm;
};

struct mw {
	struct ibv_mw ibv;
	struct object object;
	roi_mw *handle;
};

struct ah {
	struct ibv_ah ibv;
	roi_ah *handle;
	struct object object;
};

struct cq {
	union {
		struct ibv_cq ibv;
		struct ibv_cq_ex ex;
	};
	roi_cq *handle;
	struct object object;
	uint32_t events_taken; /* under its channel's mutex */
	pthread_t event_taker;
	/* From ibv_start_poll() to ibv_end_poll(). */
	bool single_threaded;
	struct lock polling;
	struct ibv_wc current;
	uint64_t timestamp;
};

struct xrcd {
	struct ibv_xrcd ibv;
	struct object object;
	roi_xrcd *handle;
	struct xrc_file *file;
};

struct srq {
	struct ibv_srq ibv;
	roi_srq *handle;
	struct object object;
	bool is_xrc;
};

/* A queue pair of the device's. That of an XRC receiver may be opened many times. */
struct endpoint {
	uint32_t number;
	uint8_t alternate_timeout;
	roi_qp *handle;
	struct list openers;
	struct ibv_ah_attr path, *alternate_path; /* as the program gave them; the second may be NULL */
};

struct qp {
	struct object object;
	struct endpoint *endpoint;
	struct list opener;
	struct xrcd *xrcd;
	struct list groups;
	roi_send *_Atomic batch; /* once it has been given a long list, and while no thread uses it */
	struct builder *builder; /* if it has the ibv_wr_* interface */
	roi_qp *handle;
	/* Without that interface, its memory ends with `ibv`. */
	union {
		struct ibv_qp ibv;
		struct ibv_qp_ex ex;
		/* The end of `ex`, which the installed header may lack. */
		struct {
			char older[offsetof(struct ibv_qp_ex, wr_abort) + sizeof(void *)];
			void (*wr_atomic_write)(struct ibv_qp_ex *qp, uint32_t key, uint64_t address,
						const void *word);
			void (*wr_flush)(struct ibv_qp_ex *qp, uint32_t key, uint64_t address,
					 size_t length, uint8_t type, uint8_t level);
		};
	};
};

/* The face's structure around the program's: FACE(qp, ibv_qp). But for a queue pair, NULL stays NULL.
 */
#define FACE(type, pointer) \
	_Generic(pointer, struct ibv_##type * : CONTAINER_OF(pointer, struct type, ibv))

/* face.c */
extern pthread_mutex_t face_lock;
extern pthread_mutex_t face_renewing; /* taken before face_lock, to renew an inherited domain */
extern pthread_cond_t face_acknowledged;

/* What a child of fork() forgets. */
struct registry {
	struct list contexts;
	struct list xrc_files;
	void *endpoints; /* a search tree, by number */
	uint32_t last_handle;
};
extern struct registry registry;

/* These return 0 or an errno, which they have logged and set. */
static inline int face_result(const char *verb, roi_status status)
{
	return LIKELY(status == ROI_OK) ? 0 : face_failed(verb, status);
}

int check_port(const char *verb, uint32_t port);
int check_mask(const char *verb, const char *name, uint64_t mask, uint64_t known);

/* context.c */
static inline struct context *context_of(struct ibv_context *context)
{
	return CONTAINER_OF(context, struct context, verbs.context);
}

/* The device under a context. A child of fork() finds an inherited context open and empty. */
roi_device *context_device(struct ibv_context *context);
/* Frees it once its last holder has called this. */
void context_drop(void *context);

/* object.c */
static inline bool object_is_inherited(const struct object *object)
{
	return object->generation != face_generation;
}

/* Zeroed memory, or NULL with the failure reported. */
void *face_allocate(const char *verb, size_t size);

/* Frees an object that could not be made, and returns NULL with errno as it was. */
void *face_discard(void *memory);

/* Gives the object to its context, and returns a number for its `handle` member. */
uint32_t object_add(struct object *object, struct ibv_context *context, enum object_kind kind);

/* Keeps `parent`, unless it is NULL, from being destroyed until the object has been removed. */
#define OBJECT_USE(user, parent) \
	((parent) ? object_swap_parent(&(user)->object, NULL, &(parent)->object) : (void)0)
void object_swap_parent(struct object *object, struct object *old, struct object *parent);

/* The first step of a destruction: refuses if the object is in use, stops its events, and waits until
 * the program has acknowledged those that it took. */
int object_retire(const char *verb, struct object *object);

/* The second, given libroi's verdict: takes the object from its context and its parents, or revives
 * it. An inherited object leaves nothing, since what it stood on may be gone or renewed. */
int object_remove(const char *verb, struct object *object, roi_status status);

/* destroyed.c */
/* The last step: frees the memory that holds the object. */
void object_free(struct object *object, void *memory);
/* Under the check setting, refuses an object that has been through that. */
int check_alive(const char *verb, const struct object *object);
/* What a destroyed queue is left with, so that the inline verbs need no test. */
extern struct ibv_context destroyed_context;

/* vocabulary.c */
void in_verbs_terms(char *to, size_t size, const char *verb, const char *message);

/* async.c */
void async_deliver(const roi_event *event);
void async_drop_locked(struct context *context, const struct object *object);

/* checking.c */
void checking_join(void);
/* False if a refusal of the face's own is no error under the check setting. */
bool checking_note_misuse(const char *verb, const char *cause);

/* A destruction that waits for the program to acknowledge events. */
struct acknowledgement_wait {
	const char *verb, *remedy;
	pthread_cond_t *condition;
	pthread_mutex_t *mutex;
	pthread_t taker;
	bool reported;
};

/* One mutex_await(). Under the check setting, a long one is a finding. */
void await_acknowledgement(struct acknowledgement_wait *wait, unsigned missing);

/* Under the check setting, what a closing context still holds is a finding. */
void checking_note_close(const struct context *context);
