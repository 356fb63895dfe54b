/* Direct copies. The kernel decides whether one process may write another, and where it may, the target
 * has no boundary to defend. What is left to ensure is that an honest requester copies only what is
 * granted, and only into its peer.
 *
 * Revocation. The requester fills in `spans`, sets `copying`, and looks at the grant again. The target
 * clears the grant, and then looks at `copying`; so one sees the other. The kernel reads the spans from
 * the shared page, so by emptying one the target cancels a call that has not begun, however long the
 * requester is stopped. It then waits only for a call that may be inside the kernel, and /proc tells it
 * when none can be. The requester brings its own pages in beforehand.
 *
 * Identity. The calls name a process by number, and numbers are reused. So the socket's owner
 * (F_SETOWN) pins the process that the number stood for, which then proves that it maps this link.
 * It could still exit or exec() just before a call, so each call first touches the target's canary, a
 * page at a random address, and stops there in any other address space. */
#include "link/shm/direct.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/random.h"
#include "base/words.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Far less than the kernel needs to go round all process numbers. */
#define PID_REUSE_TIME (200 * MICROSECOND)
/* Most copies end by then. To ask /proc sooner would take a descriptor amid ordinary traffic. */
#define COPY_PATIENCE (2 * MILLISECOND)

enum { SPAN_CANARY, SPAN_DATA };
enum { PROC_TEXT_SIZE = 320, FIELDS_BEFORE_TIMES = 12, BLIND_WAITS = 10 };

static_assert(sizeof(struct shm_span) == sizeof(struct iovec) &&
		      offsetof(struct shm_span, length) == offsetof(struct iovec, iov_len),
	      "the kernel reads spans as struct iovec");

/* The target's side. */

static void *map_canary(void)
{
	/* The stack shows how large the address space is. Its lower half is mostly empty. */
	uintptr_t half = (uintptr_t)__builtin_frame_address(0) / 2, hint;
	void *page;

	random_fill(&hint, sizeof(hint));
	hint = (half / 2 + hint % (half / 2)) & ~(uintptr_t)0xffff;
	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	page = mmap((void *)hint, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (page == MAP_FAILED)
		return NULL;
	madvise(page, 1, MADV_DONTFORK);
	return page;
}

static void *process_canary(void)
{
	static void *_Atomic canary;
	static atomic_uint generation;
	void *page = atomic_load(&generation) == fork_generation ? atomic_load(&canary) : NULL;

	if (page)
		return page;
	/* Threads that race here each keep a page, which is harmless. */
	page = map_canary();
	atomic_store(&canary, page);
	atomic_store(&generation, fork_generation);
	return page;
}

/* One of /proc's files about the copier's thread. False with errno. */
static bool read_about(const struct shm_direct *direct, pid_t copier, const char *name,
		       char text[PROC_TEXT_SIZE])
{
	snprintf(text, PROC_TEXT_SIZE, "/proc/%d/task/%d/%s", direct->pid, copier, name);

	/* Not an owned descriptor, whose record may allocate. */
	long fd = syscall(SYS_openat, AT_FDCWD, text, O_RDONLY | O_CLOEXEC);
	long length = fd < 0 ? -1 : syscall(SYS_read, fd, text, PROC_TEXT_SIZE - 1);

	if (fd >= 0)
		syscall(SYS_close, fd);
	text[MAX(length, 0)] = '\0';
	return length > 0;
}

/* What is known of the copier during one wait. */
struct copier {
	pid_t thread;
	long first_ticks; /* of its CPU time, or -1 */
	/* While /proc cannot be opened. */
	unsigned blind_rounds, blind_waits;
	struct timespec process_time;
};

/* No copy takes a second of CPU time. `fields` is the rest of its stat, after the name. */
static bool has_overrun(struct copier *copier, char *fields)
{
	for (int i = 0; fields && i < FIELDS_BEFORE_TIMES; i++)
		fields = strchr(fields + 1, ' ');
	if (!fields)
		return false;

	long ticks = strtol(fields, &fields, 10);

	ticks += strtol(fields, NULL, 10);
	if (copier->first_ticks < 0)
		copier->first_ticks = ticks;
	return ticks - copier->first_ticks > sysconf(_SC_CLK_TCK);
}

/* With no descriptor to spare, only its process's CPU clock can be read. The wait ends once that has
 * stood still for about a second, or after ten. */
static bool wait_blindly(const struct shm_direct *direct, struct copier *copier)
{
	struct timespec before = copier->process_time;
	clockid_t clock;

	if (copier->blind_waits && back_off_unless_tired(&copier->blind_rounds, true))
		return true;
	if (clock_getcpuclockid(direct->pid, &clock) || clock_gettime(clock, &copier->process_time))
		return false;
	copier->blind_rounds = 0;
	return (before.tv_sec != copier->process_time.tv_sec ||
		before.tv_nsec != copier->process_time.tv_nsec) &&
	       copier->blind_waits++ < BLIND_WAITS;
}

/* A thread is stopped or frozen only on its way out of the kernel, and a copy's sleeps there are not
 * interruptible. */
static bool may_be_in_call(const struct shm_direct *direct, struct copier *copier)
{
	char text[PROC_TEXT_SIZE], *end;

	if (!read_about(direct, copier->thread, "stat", text))
		return errno != ENOENT && errno != ESRCH && wait_blindly(direct, copier);
	if ((end = strrchr(text, ')')) && (strchr("STtZX", end[2]) || has_overrun(copier, end)))
		return false;
	if (read_about(direct, copier->thread, "wchan", text) &&
	    (strstr(text, "freezer") || strstr(text, "refrigerator")))
		return false;
	if (!read_about(direct, copier->thread, "syscall", text))
		return true;

	long call = strtol(text, &end, 10);

	return end == text || call == SYS_process_vm_readv || call == SYS_process_vm_writev;
}

/* Sees that no copy under `stag`, whose grant has been cleared, goes on. */
static void end_copy(struct shm_direct *direct, uint32_t stag)
{
	struct shm_lane *lane = direct->own;

	if (atomic_load(&lane->copying) != stag)
		return;

	struct copier copier = {.thread = lane->copier, .first_ticks = -1};
	uint64_t asks_at = clock_now() + COPY_PATIENCE;

	atomic_store(&lane->spans[SPAN_DATA].length, 0);
	for (unsigned rounds = 0; atomic_load(&lane->copying) == stag &&
				  (clock_now() < asks_at || may_be_in_call(direct, &copier));)
		back_off(&rounds);
}

/* It needs no lock, and may be repeated. */
static void cancel(struct shm_direct *direct, unsigned index, uint32_t stag)
{
	if (!stag)
		return;
	atomic_store(&direct->own->grants[index].stag, 0);
	end_copy(direct, stag);
}

static void withdraw(struct shm_direct *direct, unsigned index)
{
	cancel(direct, index, direct->granted[index]);
	atomic_store_explicit(&direct->granted[index], 0, memory_order_release);
}

/* A signal may have interrupted the lock's holder. That one is not granting this key, whose pins have
 * gone. */
void shm_direct_revoke(struct shm_direct *direct, uint32_t stag)
{
	bool is_locked = lock_take_unless_tired(&direct->lock, true);

	for (unsigned i = 0; i < SHM_GRANTS; i++) {
		uint32_t granted = direct->granted[i];

		if (stag && granted != stag)
			continue;
		if (is_locked)
			withdraw(direct, i);
		else
			cancel(direct, i, granted);
	}
	if (is_locked)
		lock_release(&direct->lock);
}

static int index_of(const struct shm_direct *direct, uint32_t channel, uint32_t stag)
{
	for (int i = 0; i < SHM_GRANTS; i++)
		if (direct->granted[i] == stag && (!stag || direct->granted_to[i] == channel))
			return i;
	return -1;
}

static uint32_t rights_of(const struct link_grant *grant)
{
	return (grant->readable ? SHM_READABLE : 0U) | (grant->writable ? SHM_WRITABLE : 0U) |
	       grant->channel << SHM_CHANNEL_SHIFT;
}

static bool is_published(const struct shm_grant *entry, const struct link_grant *grant)
{
	return entry->rights == rights_of(grant) && entry->offset == grant->offset &&
	       entry->length == grant->length && entry->address == (uintptr_t)grant->memory;
}

static void publish(struct shm_direct *direct, unsigned index, const struct link_grant *grant,
		    void *canary)
{
	struct shm_lane *lane = direct->own;
	struct shm_grant *entry = &lane->grants[index];

	atomic_store_explicit(&lane->canary_address, (uintptr_t)canary, memory_order_relaxed);
	atomic_store_explicit(&lane->challenge_address, (uintptr_t)&lane->challenge,
			      memory_order_relaxed);
	atomic_store_explicit(&entry->rights, rights_of(grant), memory_order_release);
	atomic_store_explicit(&entry->offset, grant->offset, memory_order_release);
	atomic_store_explicit(&entry->length, grant->length, memory_order_release);
	atomic_store_explicit(&entry->address, (uintptr_t)grant->memory, memory_order_release);
	atomic_store_explicit(&entry->stag, grant->stag, memory_order_release);
	direct->granted[index] = grant->stag;
	direct->granted_to[index] = grant->channel;
}

static void place_grant(struct shm_direct *direct, const struct link_grant *grant, void *canary)
{
	int index = index_of(direct, grant->channel, grant->stag);

	if (index >= 0 && is_published(&direct->own->grants[index], grant))
		return;
	if (index < 0)
		index = index_of(direct, 0, 0);
	if (index < 0)
		index = direct->next_evicted++ % SHM_GRANTS;
	withdraw(direct, (unsigned)index);
	publish(direct, (unsigned)index, grant, canary);
}

void shm_direct_grant(struct shm_direct *direct, const struct link_grant *grant)
{
	void *canary = grant->stag && direct->may_grant ? process_canary() : NULL;

	if (!canary)
		return;
	lock_take(&direct->lock);
	place_grant(direct, grant, canary);
	lock_release(&direct->lock);
}

/* The requester's side. */

void shm_direct_check_peer(struct shm_direct *direct)
{
	char self[16] = "";

	/* /proc may be another pid namespace's. */
	direct->may_grant = direct->pid && readlink("/proc/self", self, sizeof self - 1) > 0 &&
			    strtol(self, NULL, 10) == getpid();
	if (direct->pid)
		return;
	log_info("no direct copies to a peer in another pid namespace, so all goes through the ring");
	direct->reach = SHM_REACH_REFUSED;
}

static COLD bool give_up(struct shm_direct *direct, const char *reason)
{
	log_info("no direct copies to process %d (%s), so all goes through the ring", direct->pid,
		 reason);
	direct->reach = SHM_REACH_REFUSED;
	return false;
}

static COLD bool prove_reach(struct shm_direct *direct)
{
	uint64_t challenge, answer = 0;
	struct iovec local = {&answer, sizeof(answer)};
	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	struct iovec remote = {(void *)(uintptr_t)direct->peer->challenge_address, sizeof(answer)};

	random_fill(&challenge, sizeof(challenge));
	atomic_store(&direct->peer->challenge, challenge);
	if (fcntl(direct->socket, F_SETOWN, direct->pid) ||
	    process_vm_readv(direct->pid, &local, 1, &remote, 1, 0) < 0)
		return give_up(direct, strerrordesc_np(errno));
	if (answer != challenge)
		return give_up(direct, "it does not map this link");
	direct->reach = SHM_REACH_PROVEN;
	return true;
}

static bool can_reach(struct shm_direct *direct)
{
	uint64_t now = clock_now();

	if (now < direct->alive_until)
		return true;
	if (direct->reach == SHM_REACH_UNTRIED && !prove_reach(direct))
		return false;
	direct->alive_until = now + PID_REUSE_TIME;
	return fcntl(direct->socket, F_GETOWN) == direct->pid || give_up(direct, "it has exited");
}

static struct shm_grant *find_grant(struct shm_lane *lane, uint32_t channel, uint32_t stag)
{
	for (unsigned i = 0; i < SHM_GRANTS; i++)
		if (atomic_load_explicit(&lane->grants[i].stag, memory_order_acquire) == stag &&
		    lane->grants[i].rights >> SHM_CHANNEL_SHIFT == channel)
			return &lane->grants[i];
	return NULL;
}

struct copy {
	bool write;
	uint32_t channel, stag;
	uint64_t offset;
	size_t length;
	int count;
	/* The canary's byte, the caller's entries, and a Write's ending. */
	struct iovec local[LINK_MAX_IOV + 2];
	uint8_t canary_byte;
};

/* The address in the peer, or 0 if the grant does not cover the copy. */
static uintptr_t resolve(const struct shm_grant *grant, const struct copy *copy)
{
	uint64_t start, length;

	if (grant->stag != copy->stag)
		return 0;

	uint32_t rights = grant->rights;

	if (rights >> SHM_CHANNEL_SHIFT != copy->channel ||
	    !(rights & (copy->write ? SHM_WRITABLE : SHM_READABLE)))
		return 0;
	start = grant->offset;
	length = grant->length;
	if (!range_covers(start, length, copy->offset, copy->length))
		return 0;
	return (uintptr_t)(grant->address + (copy->offset - start));
}

static void set_span(struct shm_span *span, uintptr_t address, size_t length)
{
	atomic_store_explicit(&span->address, address, memory_order_relaxed);
	atomic_store_explicit(&span->length, length, memory_order_relaxed);
}

static bool call_kernel(struct shm_direct *direct, const struct copy *copy)
{
	const struct iovec *spans = (const struct iovec *)(void *)direct->peer->spans;
	ssize_t moved = (copy->write ? process_vm_writev : process_vm_readv)(
		direct->pid, copy->local, (unsigned)copy->count, spans, COUNT_OF(direct->peer->spans),
		0);

	if (moved < 0 && errno != EFAULT && errno != ENOMEM)
		return give_up(direct, strerrordesc_np(errno));
	/* A short copy was cancelled, or met a page that the kernel will not pin. */
	return moved == (ssize_t)copy->length + 1;
}

static pid_t thread_id(void)
{
	static _Thread_local struct {
		pid_t id;
		unsigned generation;
	} self __attribute__((tls_model("initial-exec")));

	if (UNLIKELY(!self.id || self.generation != fork_generation)) {
		self.id = gettid();
		self.generation = fork_generation;
	}
	return self.id;
}

static bool carry_out(struct shm_direct *direct, const struct shm_grant *grant, const struct copy *copy)
{
	struct shm_lane *lane = direct->peer;
	uintptr_t address = resolve(grant, copy);
	bool done;

	if (!address || !can_reach(direct))
		return false;
	set_span(&lane->spans[SPAN_CANARY], (uintptr_t)lane->canary_address, 1);
	set_span(&lane->spans[SPAN_DATA], address, copy->length);
	atomic_store_explicit(&lane->copier, thread_id(), memory_order_relaxed);
	atomic_store(&lane->copying, copy->stag);
	done = resolve(grant, copy) == address && call_kernel(direct, copy);
	atomic_store_explicit(&lane->copying, 0, memory_order_release);
	return done;
}

static void gather(struct copy *copy, const struct iovec *iov, int count)
{
	copy->canary_byte = 0;
	copy->local[0] = (struct iovec){&copy->canary_byte, 1};
	copy->count = 1;
	copy->length = 0;
	for (int i = 0; i < count; i++) {
		if (iov[i].iov_len)
			copy->local[copy->count++] = iov[i];
		copy->length += iov[i].iov_len;
	}
}

/* A page that is slow to come would otherwise hold up the target's revocation. */
static void touch_pages(const struct iovec *iov, int count)
{
	enum { SMALLEST_PAGE = 4096 };

	for (int i = 0; i < count; i++) {
		uintptr_t at = (uintptr_t)iov[i].iov_base, end = at + iov[i].iov_len;

		for (; at < end; at = (at | (SMALLEST_PAGE - 1)) + 1)
			(void)__atomic_load_n((const volatile uint8_t *)at, __ATOMIC_RELAXED);
	}
}

static void take_ending(struct copy *copy, uint8_t *ending, size_t length)
{
	while (length) {
		struct iovec *last = &copy->local[copy->count - 1];
		size_t part = MIN(length, last->iov_len);

		length -= part;
		last->iov_len -= part;
		memcpy(ending + length, (uint8_t *)last->iov_base + last->iov_len, part);
		copy->count -= !last->iov_len;
	}
}

static bool keeps_words_whole(const struct copy *copy, uintptr_t address)
{
	for (int i = 1; i < copy->count; address += copy->local[i++].iov_len)
		if (copy->local[i].iov_len >= WORD_SIZE &&
		    string_copy_tears(address, copy->local[i].iov_base))
			return false;
	return true;
}

/* The ending lands after the rest, and in one piece: see base/words.h. */
static bool write_in_order(struct shm_direct *direct, const struct shm_grant *grant, struct copy *copy,
			   uintptr_t address)
{
	uint64_t room[1 + CLOSE_AHEAD / WORD_SIZE];
	size_t size = ending_size(address + copy->length, copy->length);
	struct iovec ending = {untearing_source(address + copy->length - size, room), size};

	take_ending(copy, ending.iov_base, ending.iov_len);
	if (!keeps_words_whole(copy, address))
		return false;
#if defined(__x86_64__)
	/* The kernel copies each entry by itself, and stores of separate copies keep their order. */
	copy->local[copy->count++] = ending;
#else
	if ((copy->length -= ending.iov_len) && !carry_out(direct, grant, copy))
		return false;
	shm_fence();
	copy->offset += copy->length;
	gather(copy, &ending, 1);
#endif
	return carry_out(direct, grant, copy);
}

bool shm_direct_copy(struct shm_direct *direct, uint32_t channel, bool write, uint32_t stag,
		     uint64_t offset, const struct iovec *iov, int count)
{
	const struct shm_grant *grant;
	struct copy copy;

	if (direct->reach == SHM_REACH_REFUSED || !stag ||
	    atomic_load_explicit(&direct->peer->state, memory_order_relaxed) == SHM_POLLING)
		return false;
	grant = find_grant(direct->peer, channel, stag);
	if (!grant)
		return false;
	copy.write = write;
	copy.channel = channel;
	copy.stag = stag;
	copy.offset = offset;
	gather(&copy, iov, count);

	/* The whole must be granted before any part moves. */
	uintptr_t address = copy.length && copy.length <= SHM_MAX_DIRECT ? resolve(grant, &copy) : 0;

	if (!address)
		return false;
	touch_pages(iov, count);
	return write ? write_in_order(direct, grant, &copy, address) : carry_out(direct, grant, &copy);
}
