/* Atomic Write and Flush. */
#include "fixture/fixture.h"

#include <stdio.h>
#include <sys/mman.h>

/* What the installed header may lack. */
enum { WITH_BOTH = 3 << 11, WC_FLUSH = 8, WC_ATOMIC_WRITE = 9 };
enum { GLOBAL = 1, PERSISTENT = 2, RANGE = 0, WHOLE = 1 };

struct newest_calls {
	void (*abort)(struct ibv_qp_ex *qp);
	void (*atomic_write)(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, const void *word);
	void (*flush)(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, size_t length, uint8_t type,
		      uint8_t level);
};

#define WRITABLE (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)
#define FLUSHABLE (WRITABLE | GLOBAL_RIGHT | PERSISTENT_RIGHT)
#define SIZE (256 * KIB)

static struct ibv_qp_ex *start(struct newest_calls *calls)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a->qp);
	memcpy(calls, (char *)qp + offsetof(struct ibv_qp_ex, wr_abort), sizeof *calls);
	ibv_wr_start(qp);
	qp->wr_id = 0;
	qp->wr_flags = IBV_SEND_SIGNALED;
	return qp;
}

static void write_word(uint32_t key, const void *address, uint64_t word)
{
	struct newest_calls calls;
	struct ibv_qp_ex *qp = start(&calls);
	calls.atomic_write(qp, key, (uintptr_t)address, &word);
	accepted(ibv_wr_complete(qp));
}

static int try_flush(uint32_t key, const void *address, size_t length, uint8_t type, uint8_t level)
{
	struct newest_calls calls;
	struct ibv_qp_ex *qp = start(&calls);
	calls.flush(qp, key, (uintptr_t)address, length, type, level);
	return ibv_wr_complete(qp);
}

TEST(atomic_write_needs_only_the_write_right_and_follows_earlier_requests)
{
	pair(.send_ops = WITH_BOTH, .denied = IBV_ACCESS_REMOTE_ATOMIC);
	uint32_t key = region(b, 0, 64, FLUSHABLE)->rkey;
	post(a, IBV_WR_RDMA_WRITE, .length = 24, .rkey = key, .unsignalled = true);
	accepted(try_flush(key, b->memory, 24, GLOBAL, RANGE));
	write_word(key, b->memory + 8, 0x0102030405060708);
	assert_int_equal(done(a, 0).opcode, WC_FLUSH);
	assert_int_equal(done(a, 0).opcode, WC_ATOMIC_WRITE);
	landed(b, 0, a, 0, 8);
	holds_word(b, 8, 0x0102030405060708);
	landed(b, 16, a, 16, 8);
}

TEST(bad_atomic_write_changes_nothing)
{
	const struct {
		size_t at;
		unsigned access, denied;
		enum ibv_wc_status status;
	} rows[] = {
		{4, WRITABLE, 0, IBV_WC_REM_INV_REQ_ERR},
		{64, WRITABLE, 0, IBV_WC_REM_ACCESS_ERR},
		{0, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC, 0, IBV_WC_REM_ACCESS_ERR},
		{0, WRITABLE, IBV_ACCESS_REMOTE_WRITE, IBV_WC_REM_INV_REQ_ERR},
	};
	for (size_t i = 0; i < COUNT(rows); i++) {
		pair(.send_ops = WITH_BOTH, .denied = rows[i].denied);
		write_word(region(b, 0, 64, rows[i].access)->rkey, b->memory + rows[i].at, 1);
		failed(a, 0, rows[i].status);
	}
}

TEST(flush_is_held_to_its_rights_and_range)
{
	const struct {
		size_t length;
		uint8_t type, level;
		unsigned access, denied;
		enum ibv_wc_status status;
	} rows[] = {
		{64, GLOBAL | PERSISTENT, RANGE, GLOBAL_RIGHT | PERSISTENT_RIGHT, 0, IBV_WC_SUCCESS},
		{0, GLOBAL, RANGE, GLOBAL_RIGHT, 0, IBV_WC_SUCCESS},
		{SIZE_MAX, GLOBAL, WHOLE, GLOBAL_RIGHT, 0, IBV_WC_SUCCESS},
		{65, GLOBAL, RANGE, FLUSHABLE, 0, IBV_WC_REM_ACCESS_ERR},
		{64, GLOBAL, RANGE, PERSISTENT_RIGHT, 0, IBV_WC_REM_ACCESS_ERR},
		{0, GLOBAL | PERSISTENT, WHOLE, GLOBAL_RIGHT, 0, IBV_WC_REM_ACCESS_ERR},
		{64, PERSISTENT, RANGE, FLUSHABLE, PERSISTENT_RIGHT, IBV_WC_REM_INV_REQ_ERR},
	};
	for (size_t i = 0; i < COUNT(rows); i++) {
		pair(.send_ops = WITH_BOTH, .denied = rows[i].denied);
		accepted(try_flush(region(b, 0, 64, rows[i].access)->rkey, b->memory, rows[i].length,
				   rows[i].type, rows[i].level));
		failed(a, 0, rows[i].status);
	}
	pair(.send_ops = WITH_BOTH);
	assert_int_equal(try_flush(b->rkey, b->memory, 8, 0, RANGE), EINVAL);
	assert_int_equal(try_flush(b->rkey, b->memory, 8, 4, RANGE), EINVAL);
	assert_int_equal(try_flush(b->rkey, b->memory, 8, GLOBAL, 2), EINVAL);
}

TEST(both_are_replayed_behind_a_send_that_waits)
{
	pair(.send_ops = WITH_BOTH);
	uint32_t key = region(b, 0, 64, FLUSHABLE)->rkey;
	post(a, IBV_WR_SEND, .id = 1);
	accepted(try_flush(key, NULL, 0, PERSISTENT, WHOLE));
	write_word(key, b->memory, 7);
	nothing_completes(a);
	untouched(b);
	receive(b, .id = 2);
	done(a, 1);
	done(a, 0);
	done(a, 0);
	holds_word(b, 0, 7);
}

static unsigned dirty_kib(const void *mapping)
{
	FILE *maps = fopen("/proc/self/smaps", "r");
	char line[512], head[32];
	unsigned total = 0;
	bool inside = false;
	snprintf(head, sizeof head, "%08lx-", (unsigned long)mapping);
	while (fgets(line, sizeof line, maps) && !(inside && strstr(line, "VmFlags:"))) {
		inside |= !strncmp(line, head, strlen(head));
		if (inside && (strstr(line, "Shared_Dirty:") || strstr(line, "Private_Dirty:")))
			total += (unsigned)strtoul(strchr(line, ':') + 1, NULL, 10);
	}
	fclose(maps);
	assert_true(inside);
	return total;
}

TEST(persistent_flush_reaches_the_file)
{
	char name[] = "/var/tmp/roi-flush-XXXXXX";
	int fd = mkstemp(name);
	assert_true(fd >= 0 && !unlink(name) && !ftruncate(fd, SIZE));
	uint8_t *file = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	close(fd);
	/* Some file systems have no disk to write to. */
	file[0] = 1;
	bool has_disk = dirty_kib(file) && !msync(file, SIZE, MS_SYNC) && !dirty_kib(file);
	pair(.send_ops = WITH_BOTH, .size = SIZE);
	struct ibv_mr *regions[] = {make_mr(pd, file, SIZE, FLUSHABLE),
				    make_mr(pd, NULL, SIZE_MAX, FLUSHABLE | IBV_ACCESS_ON_DEMAND)};
	for (unsigned i = 0; i < 2 * COUNT(regions); i++) {
		uint32_t key = regions[i / 2]->rkey;
		post(a, IBV_WR_RDMA_WRITE, .length = SIZE, .remote = ADDRESS(file), .rkey = key,
		     .unsignalled = true);
		accepted(try_flush(key, file + 1, SIZE - 1, PERSISTENT, i % 2 ? WHOLE : RANGE));
		done(a, 0);
		if (has_disk)
			assert_int_equal(dirty_kib(file), 0);
	}
	assert_int_equal(munmap(file, SIZE), 0);
}

MAIN(CASE(atomic_write_needs_only_the_write_right_and_follows_earlier_requests),
     CASE(bad_atomic_write_changes_nothing), CASE(flush_is_held_to_its_rights_and_range),
     CASE(both_are_replayed_behind_a_send_that_waits), CASE(persistent_flush_reaches_the_file))
