/* DMA regions, mapped iovecs and areas, other processes' buffers, and allocated keys. */
#include "support.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FILE_SIZE = 1 << 18, OFFSET = 70001, LENGTH = 5000 };

static struct pair pair;

static roi_wc_status to_b(roi_opcode opcode, const roi_sge *sge, uint32_t count)
{
	return perform(&pair.a, (roi_send){.opcode = opcode,
					   .sge = sge,
					   .sge_count = count,
					   .remote_key = roi_mr_remote_key(pair.b.mr),
					   .remote_address = (uintptr_t)pair.b.buffer});
}

static roi_wc_status write_from_a(uint64_t address, uint32_t key, uint32_t length)
{
	return transfer(&pair.a, ROI_OP_WRITE, end_sge(&pair.a, 0, length), address, key);
}

static void connect_pair(void)
{
	pair_open(&pair, ROI_QP_RC);
	fill(pair.a.buffer, BUFFER_SIZE, 7);
}

/* After a failed request. */
static void reconnect_pair(void)
{
	pair_close(&pair);
	connect_pair();
}

static void *forbidden_page(void)
{
	static void *page;

	if (!page)
		page = mmap(NULL, BUFFER_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	return page;
}

static void a_whole_space_key_is_local_and_survives_bad_addresses(void **state)
{
	char on_stack[] = "never registered";
	roi_mr *all;

	(void)state;
	need_dma_regions();
	EXPECT(ROI_INVALID, roi_mr_register_dma(pd, 0, 0, ROI_ACCESS_REMOTE_READ, &all));
	OK(roi_mr_register_dma(pd, 0, 0, ROI_ACCESS_LOCAL_WRITE, &all));
	connect_pair();

	roi_sge sge = {(uintptr_t)on_stack, sizeof(on_stack), roi_mr_local_key(all)};
	assert_int_equal(to_b(ROI_OP_WRITE, &sge, 1), ROI_WC_OK);
	assert_string_equal((char *)pair.b.buffer, on_stack);
	sge.address = (uintptr_t)forbidden_page();
	assert_int_equal(to_b(ROI_OP_WRITE, &sge, 1), ROI_WC_LOCAL_PROTECTION_ERR);
	reconnect_pair();
	assert_int_equal(to_b(ROI_OP_READ, &sge, 1), ROI_WC_LOCAL_PROTECTION_ERR);
	reconnect_pair();
	assert_int_equal(write_from_a((uintptr_t)on_stack, roi_mr_remote_key(all), 4),
			 ROI_WC_REMOTE_ACCESS_ERR);
	pair_close(&pair);
	OK(roi_mr_deregister(all));
}

static void a_bounded_dma_region_takes_remote_access(void **state)
{
	uint8_t *pages = mmap(NULL, BUFFER_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	roi_mr *mr;

	(void)state;
	need_dma_regions();
	OK(roi_mr_register_dma(pd, (uintptr_t)pages, LENGTH, ALL_RIGHTS, &mr));
	connect_pair();
	assert_int_equal(write_from_a((uintptr_t)pages, roi_mr_remote_key(mr), LENGTH),
			 ROI_WC_REMOTE_ACCESS_ERR);
	mprotect(pages, BUFFER_SIZE, PROT_READ | PROT_WRITE);
	reconnect_pair();
	assert_int_equal(write_from_a((uintptr_t)pages, roi_mr_remote_key(mr), LENGTH), ROI_WC_OK);
	assert_memory_equal(pages, pair.a.buffer, LENGTH);
	assert_int_equal(write_from_a((uintptr_t)pages + 1, roi_mr_remote_key(mr), LENGTH),
			 ROI_WC_REMOTE_ACCESS_ERR);
	assert_int_equal(pages[LENGTH], 0);
	pair_close(&pair);
	OK(roi_mr_deregister(mr));
	munmap(pages, BUFFER_SIZE);
}

static void an_iovec_maps_with_the_reserved_key(void **state)
{
	char text[] = "abcdefgh";
	struct iovec iov[] = {{text + 4, 2}, {text + 6, 2}, {text, 0}, {text, 3}};
	roi_iov_attr attr = ROI_STRUCT(roi_iov_attr, .iov = iov, .iov_count = 4);
	roi_sge sge[2];
	uint32_t count;

	(void)state;
	need_dma_regions();
	EXPECT(ROI_LIMIT, roi_iov_map(device, &attr, sge, 1, &count, NULL));
	OK(roi_iov_map(device, &attr, sge, 2, &count, NULL));
	assert_int_equal(count, 2);
	assert_int_equal(sge[0].key, limits.reserved_key);
	connect_pair();
	assert_int_equal(to_b(ROI_OP_WRITE, sge, count), ROI_WC_OK);
	assert_string_equal((char *)pair.b.buffer, "efghabc");
	pair_close(&pair);
}

static roi_wc_status write_with_alternate_key(void *bytes, size_t length, roi_mr *mr)
{
	roi_iov_attr attr =
		ROI_STRUCT(roi_iov_attr, .iov = &(struct iovec){bytes, length}, .iov_count = 1,
			   .flags = ROI_IOV_ALT_LKEY, .alt_key = roi_mr_local_key(mr));
	uint32_t count;
	roi_sge sge;

	OK(roi_iov_map(device, &attr, &sge, 1, &count, NULL));
	return to_b(ROI_OP_WRITE, &sge, count);
}

/* Linux's rxe reports such a request as flushed. */
static void assert_bad_local_key(roi_wc_status status)
{
	if (strcmp(limits.driver, "kernel") != 0 || status != ROI_WC_FLUSHED)
		assert_int_equal(status, ROI_WC_LOCAL_PROTECTION_ERR);
}

static void an_alternate_key_brings_its_range_and_domain(void **state)
{
	static char text[] = "0123456789";
	roi_mr_attr attr = ROI_STRUCT(roi_mr_attr, .address = text, .length = 4);
	roi_mr *ours, *foreign;
	roi_pd *other;

	(void)state;
	OK(roi_pd_create(device, &other));
	OK(roi_mr_register(pd, &attr, &ours));
	OK(roi_mr_register(other, &attr, &foreign));
	connect_pair();
	assert_int_equal(write_with_alternate_key(text, 4, ours), ROI_WC_OK);
	assert_string_equal((char *)pair.b.buffer, "0123");
	assert_bad_local_key(write_with_alternate_key(text, 5, ours));
	reconnect_pair();
	assert_bad_local_key(write_with_alternate_key(text, 4, foreign));
	pair_close(&pair);
	OK(roi_mr_deregister(ours));
	OK(roi_mr_deregister(foreign));
	OK(roi_pd_destroy(other));
}

static roi_wc_status fast_register(roi_mr *mr, roi_area *area, uint8_t key_tag)
{
	return perform(&pair.b, (roi_send){.opcode = ROI_OP_FAST_REGISTER,
					   .fast_register = {mr, area, 0x1000, ALL_RIGHTS, key_tag}});
}

static roi_wc_status invalidate(uint32_t key)
{
	return perform(&pair.b, (roi_send){.opcode = ROI_OP_INVALIDATE, .invalidate = {key}});
}

static void fast_registration_joins_an_area_until_it_is_invalidated(void **state)
{
	static uint8_t first[100], second[LENGTH];
	struct iovec iov[] = {{second + 1, LENGTH - 1}, {first, sizeof(first)}};
	roi_area *area;
	roi_mr *mr;

	(void)state;
	need(ROI_HCA_FAST_REGISTER);
	OK(roi_area_map(device, &ROI_STRUCT(roi_area_attr, .iov = iov, .iov_count = 2), &area));
	OK(roi_mr_allocate(pd, ROI_KEY_SLEEP, &mr));
	connect_pair();

	uint32_t key = roi_mr_remote_key(mr);
	for (uint8_t tag = 1; tag <= 2; tag++) {
		fill(pair.a.buffer, BUFFER_SIZE, tag);
		key = roi_key_with_tag(key, tag);
		assert_int_equal(fast_register(mr, area, tag), ROI_WC_OK);
		assert_int_equal(write_from_a(0x1000, key, LENGTH + 99), ROI_WC_OK);
		assert_memory_equal(second + 1, pair.a.buffer, LENGTH - 1);
		assert_memory_equal(first, pair.a.buffer + LENGTH - 1, sizeof(first));
		assert_int_equal(invalidate(key), ROI_WC_OK);
	}
	assert_int_equal(write_from_a(0x1000, key, 1), ROI_WC_REMOTE_ACCESS_ERR);
	pair_close(&pair);
	OK(roi_mr_deregister(mr));
	OK(roi_area_unmap(area));
}

static void a_queued_fast_registration_outlives_its_area(void **state)
{
	static uint8_t wanted[16], other[16];
	struct iovec iov[] = {{wanted + 8, 8}, {wanted, 8}}, decoy[] = {{other, 8}, {other + 8, 8}};
	roi_area *area;
	roi_mr *mr;

	(void)state;
	need(ROI_HCA_FAST_REGISTER);
	OK(roi_area_map(device, &ROI_STRUCT(roi_area_attr, .iov = iov, .iov_count = 2), &area));
	OK(roi_mr_allocate(pd, ROI_KEY_SLEEP, &mr));
	connect_pair();

	roi_send request = {.opcode = ROI_OP_FAST_REGISTER,
			    .fast_register = {mr, area, 0x1000, ALL_RIGHTS, 1}};
	roi_qp_params params = ROI_STRUCT(roi_qp_params, .state = ROI_QP_DRAIN);

	OK(roi_qp_modify(pair.b.qp, &params, ROI_QP_SET_STATE));
	OK(roi_post_send(pair.b.qp, &request, 1, NULL));
	OK(roi_area_unmap(area));
	/* It is likely to get the first one's memory. */
	OK(roi_area_map(device, &ROI_STRUCT(roi_area_attr, .iov = decoy, .iov_count = 2), &area));
	params.state = ROI_QP_RTS;
	OK(roi_qp_modify(pair.b.qp, &params, ROI_QP_SET_STATE));
	assert_int_equal(write_from_a(0x1000, roi_key_with_tag(roi_mr_remote_key(mr), 1), 8),
			 ROI_WC_OK);
	assert_memory_equal(wanted + 8, pair.a.buffer, 8);

	/* One that never runs leaves nothing for a leak checker. */
	params.state = ROI_QP_DRAIN;
	request.fast_register.area = area;
	OK(roi_qp_modify(pair.b.qp, &params, ROI_QP_SET_STATE));
	OK(roi_post_send(pair.b.qp, &request, 1, NULL));
	pair_close(&pair);
	OK(roi_mr_deregister(mr));
	OK(roi_area_unmap(area));
}

static void memory_management_fails_with_its_own_status(void **state)
{
	static uint8_t bytes[8];
	roi_area *area;
	roi_mr *mr;

	(void)state;
	need(ROI_HCA_FAST_REGISTER);
	EXPECT(ROI_BAD_ADDRESS,
	       roi_area_map(device,
			    &ROI_STRUCT(roi_area_attr, .iov = &(struct iovec){NULL, 8}, .iov_count = 1),
			    &area));
	OK(roi_area_map(device,
			&ROI_STRUCT(roi_area_attr, .iov = &(struct iovec){bytes, 8}, .iov_count = 1),
			&area));
	OK(roi_mr_allocate(pd, ROI_KEY_SLEEP, &mr));
	connect_pair();
	assert_int_equal(fast_register(mr, area, 1), ROI_WC_OK);
	assert_int_equal(fast_register(mr, area, 2), ROI_WC_MEM_MGT_OP_ERR);
	reconnect_pair();
	assert_int_equal(invalidate(roi_key_with_tag(roi_mr_remote_key(mr), 9)), ROI_WC_MEM_MGT_OP_ERR);
	pair_close(&pair);
	OK(roi_mr_deregister(mr));
	OK(roi_area_unmap(area));
}

static roi_wc_status send_with_invalidate(struct pair *through, uint32_t key)
{
	post_receive(&through->b, end_sge(&through->b, 0, 8));

	roi_wc_status status = perform(
		&through->a,
		(roi_send){.opcode = ROI_OP_SEND, .flags = ROI_SEND_INVALIDATE, .remote_key = key});

	next_completion(through->b.cq);
	return status;
}

static void a_peer_cannot_invalidate_a_key_that_another_uses(void **state)
{
	static uint8_t bytes[8];
	struct pair other;
	roi_area *area;
	roi_mr *mr;

	(void)state;
	need_soft_driver();
	OK(roi_area_map(device,
			&ROI_STRUCT(roi_area_attr, .iov = &(struct iovec){bytes, 8}, .iov_count = 1),
			&area));
	OK(roi_mr_allocate(pd, ROI_KEY_SLEEP, &mr));
	connect_pair();
	pair_open(&other, ROI_QP_RC);

	uint32_t key = roi_key_with_tag(roi_mr_remote_key(mr), 1);
	assert_int_equal(fast_register(mr, area, 1), ROI_WC_OK);
	assert_int_equal(write_from_a(0x1000, key, 8), ROI_WC_OK);
	assert_int_not_equal(send_with_invalidate(&other, key), ROI_WC_OK);
	assert_int_equal(write_from_a(0x1000, key, 8), ROI_WC_OK);
	assert_int_equal(send_with_invalidate(&pair, key), ROI_WC_OK);
	assert_int_equal(write_from_a(0x1000, key, 8), ROI_WC_REMOTE_ACCESS_ERR);
	pair_close(&other);
	pair_close(&pair);
	OK(roi_mr_deregister(mr));
	OK(roi_area_unmap(area));
}

static void reregistration_gives_new_keys_unless_asked(void **state)
{
	static uint8_t bytes[8];
	roi_mr_attr attr = ROI_STRUCT(roi_mr_attr, .address = bytes, .length = 8, .access = ALL_RIGHTS);
	roi_mr *mr;

	(void)state;
	need_soft_driver();
	OK(roi_mr_register(pd, &attr, &mr));

	uint32_t old = roi_mr_remote_key(mr);
	attr.flags = ROI_MR_KEEP_KEYS;
	OK(roi_mr_reregister(mr, pd, &attr));
	assert_int_equal(roi_mr_remote_key(mr), old);
	attr.flags = 0;
	OK(roi_mr_reregister(mr, pd, &attr));
	assert_int_not_equal(roi_mr_remote_key(mr), old);
	OK(roi_mr_deregister(mr));
}

static void an_area_that_loses_a_piece_serves_the_others(void **state)
{
	size_t page = (size_t)getpagesize();
	uint8_t *pages =
		mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct iovec iov[] = {{pages + page, 8}, {pages, 8}};
	roi_area *area;
	roi_mr *mr;

	(void)state;
	need_soft_driver();
	OK(roi_area_map(device, &ROI_STRUCT(roi_area_attr, .iov = iov, .iov_count = 2), &area));
	OK(roi_mr_allocate(pd, ROI_KEY_SLEEP, &mr));
	connect_pair();

	uint32_t key = roi_key_with_tag(roi_mr_remote_key(mr), 1);
	assert_int_equal(fast_register(mr, area, 1), ROI_WC_OK);
	munmap(pages, page);
	assert_int_equal(write_from_a(0x1000, key, 8), ROI_WC_OK);
	assert_int_equal(write_from_a(0x1008, key, 8), ROI_WC_REMOTE_ACCESS_ERR);
	pair_close(&pair);
	OK(roi_mr_deregister(mr));
	OK(roi_area_unmap(area));
	munmap(pages + page, page);
}

static void a_window_can_be_tied_to_one_connection(void **state)
{
	struct pair other;
	roi_mw *mw;

	(void)state;
	need(ROI_HCA_WINDOWS);
	need_soft_driver();
	connect_pair();
	pair_open(&other, ROI_QP_RC);
	OK(roi_mw_create(pd, ROI_MW_PER_QP, &mw));

	uint64_t address = (uintptr_t)pair.b.buffer;
	uint32_t key = roi_key_with_tag(roi_mw_key(mw), 5);
	roi_send bind = {
		.opcode = ROI_OP_BIND,
		.bind = {mw, address, 16, roi_mr_local_key(pair.b.mr), ROI_ACCESS_REMOTE_WRITE, 5}};
	assert_int_equal(perform(&pair.b, bind), ROI_WC_OK);
	assert_int_equal(write_from_a(address, key, 16), ROI_WC_OK);
	assert_int_equal(transfer(&other.a, ROI_OP_WRITE, end_sge(&other.a, 0, 16), address, key),
			 ROI_WC_REMOTE_ACCESS_ERR);
	assert_int_equal(perform(&pair.b, bind), ROI_WC_MEM_WIN_BIND_ERR);
	OK(roi_mw_destroy(mw));
	pair_close(&other);
	pair_close(&pair);
}

static int user_fd;

static int write_greeting(void)
{
	return pwrite(user_fd, "owner", 6, OFFSET) != 6;
}

/* A file that another process wrote and left. */
static void make_user_buf(void)
{
	need(ROI_HCA_USER_BUF | ROI_HCA_FAST_REGISTER);
	user_fd = memfd_create("buffer", 0);
	assert_int_equal(ftruncate(user_fd, FILE_SIZE), 0);
	assert_int_equal(run_in_child(write_greeting), 0);
}

static void assert_user_buf_holds(const uint8_t *bytes)
{
	uint8_t found[1 + LENGTH + 1];

	assert_int_equal(pread(user_fd, found, sizeof(found), OFFSET - 1), sizeof(found));
	assert_memory_equal(found + 1, bytes, LENGTH);
	assert_int_equal(found[0] | found[1 + LENGTH], 0);
}

/* Through a key of b's that addresses the buffer from 0x1000. */
static void use_and_truncate(uint32_t key)
{
	assert_int_equal(transfer(&pair.a, ROI_OP_READ, end_sge(&pair.a, 0, 6), 0x1000, key),
			 ROI_WC_OK);
	assert_string_equal((char *)pair.a.buffer, "owner");
	pair.a.buffer[0] = 'O';
	assert_int_equal(write_from_a(0x1000, key, LENGTH), ROI_WC_OK);
	assert_user_buf_holds(pair.a.buffer);
	assert_int_equal(ftruncate(user_fd, 0), 0);
	assert_int_equal(write_from_a(0x1000, key, LENGTH), ROI_WC_REMOTE_ACCESS_ERR);
	close(user_fd);
}

static void a_user_buf_region_outlives_its_descriptor_and_survives_truncation(void **state)
{
	roi_mr *mr;

	(void)state;
	make_user_buf();

	roi_mr_attr attr =
		ROI_STRUCT(roi_mr_attr, .flags = ROI_MR_USER_BUF, .fd = dup(user_fd), .offset = OFFSET,
			   .length = LENGTH, .iova = 0x1000, .access = ALL_RIGHTS);
	OK(roi_mr_register(pd, &attr, &mr));
	close(attr.fd);
	connect_pair();
	use_and_truncate(roi_mr_remote_key(mr));
	pair_close(&pair);
	OK(roi_mr_deregister(mr));
}

static void a_user_buf_area_survives_truncation(void **state)
{
	roi_area *area;
	roi_mr *mr;

	(void)state;
	make_user_buf();
	OK(roi_area_map(device,
			&ROI_STRUCT(roi_area_attr, .flags = ROI_VA_USER_BUF, .fd = user_fd,
				    .offset = OFFSET, .length = LENGTH),
			&area));
	OK(roi_mr_allocate(pd, ROI_KEY_NOSLEEP, &mr));
	connect_pair();
	assert_int_equal(fast_register(mr, area, 1), ROI_WC_OK);
	use_and_truncate(roi_key_with_tag(roi_mr_remote_key(mr), 1));
	pair_close(&pair);
	OK(roi_mr_deregister(mr));
	OK(roi_area_unmap(area));
}

static void a_user_buf_iovec_survives_truncation(void **state)
{
	roi_mapping *mapping;
	uint32_t count;
	roi_sge sge;

	(void)state;
	make_user_buf();
	OK(roi_iov_map(device,
		       &ROI_STRUCT(roi_iov_attr, .flags = ROI_IOV_USER_BUF, .fd = user_fd,
				   .offset = OFFSET, .length = LENGTH),
		       &sge, 1, &count, &mapping));
	connect_pair();
	fill(pair.b.buffer, LENGTH, 3);
	assert_int_equal(to_b(ROI_OP_READ, &sge, count), ROI_WC_OK);
	assert_user_buf_holds(pair.b.buffer);
	assert_int_equal(ftruncate(user_fd, 0), 0);
	assert_int_equal(to_b(ROI_OP_WRITE, &sge, count), ROI_WC_LOCAL_PROTECTION_ERR);
	pair_close(&pair);
	OK(roi_iov_unmap(mapping));
	close(user_fd);
}

static void a_bad_user_buf_is_refused(void **state)
{
	roi_mr_attr attr =
		ROI_STRUCT(roi_mr_attr, .flags = ROI_MR_USER_BUF, .fd = -1, .length = FILE_SIZE);
	char path[32];
	roi_mr *mr;

	(void)state;
	make_user_buf();
	EXPECT(ROI_INVALID, roi_mr_register(pd, &attr, &mr));
	snprintf(path, sizeof(path), "/proc/self/fd/%d", user_fd);
	attr.fd = open(path, O_RDONLY);
	attr.offset = 1;
	EXPECT(ROI_BAD_ADDRESS, roi_mr_register(pd, &attr, &mr));
	attr.offset = UINT64_MAX;
	EXPECT(ROI_INVALID, roi_mr_register(pd, &attr, &mr));
	attr.offset = 0;
	attr.access = ROI_ACCESS_LOCAL_WRITE;
	EXPECT(ROI_BAD_ADDRESS, roi_mr_register(pd, &attr, &mr));
	assert_error_names("writing");
	close(attr.fd);
	close(user_fd);
}

enum { KEY_POOL = 200 }; /* as main() sets it */

static void the_key_pool_runs_dry_and_sleeping_grows_it(void **state)
{
	static roi_mr *keys[4096];
	size_t count = 0;

	(void)state;
	need(ROI_HCA_FAST_REGISTER);
	while (roi_mr_allocate(pd, ROI_KEY_NOSLEEP, &keys[count]) == ROI_OK)
		assert_in_range(++count, 1, KEY_POOL);
	assert_int_equal(count, KEY_POOL);
	EXPECT(ROI_NO_RESOURCES, roi_mr_allocate(pd, ROI_KEY_NOSLEEP, &keys[count]));
	OK(roi_mr_deregister(keys[0]));
	OK(roi_mr_allocate(pd, ROI_KEY_NOSLEEP, &keys[0]));
	OK(roi_mr_allocate(pd, ROI_KEY_SLEEP, &keys[count++]));
	for (int i = 0; i < KEY_POOL; i++)
		OK(roi_mr_allocate(pd, ROI_KEY_NOSLEEP, &keys[count++]));
	while (count)
		OK(roi_mr_deregister(keys[--count]));
}

/* The sanitizers bring their own allocator, and make system calls of their own. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define CAN_WATCH_CALLS 0
#else
#define CAN_WATCH_CALLS 1

static _Thread_local bool may_not_allocate;

#define WATCH(name, parameters, ...)                                 \
	void *__libc_##name parameters;                              \
	__attribute__((visibility("default"))) void *name parameters \
	{                                                            \
		if (may_not_allocate)                                \
			_exit(2);                                    \
		return __libc_##name(__VA_ARGS__);                   \
	}

/* clang-format off */
WATCH(malloc, (size_t size), size)
WATCH(calloc, (size_t nmemb, size_t size), nmemb, size)
WATCH(realloc, (void *ptr, size_t size), ptr, size)
/* clang-format on */

static roi_key_wait watched_wait;

static unsigned *keys_allocated; /* shared with the child, and set only if it got to the end */

/* Any system call but the exit kills this process, and so does any allocation. */
static int allocate_keys_while_watched(void)
{
	struct sock_filter only_exit[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
	};
	unsigned count = 0;
	roi_mr *mr;

	setenv("CMOCKA_TEST_ABORT", "1", 1);
	open_device(NULL);
	if (prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, only_exit}))
		return 3;
	may_not_allocate = true;
	while (count < 4000 && roi_mr_allocate(pd, watched_wait, &mr) == ROI_OK)
		count++;
	*keys_allocated = count;
	return 0;
}

static unsigned keys_while_watched(roi_key_wait wait)
{
	keys_allocated = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	watched_wait = wait;
	run_in_child(allocate_keys_while_watched);

	unsigned count = *keys_allocated;

	munmap(keys_allocated, 1);
	return count;
}

static void nosleep_makes_no_allocation_or_system_call(void **state)
{
	(void)state;
	need(ROI_HCA_FAST_REGISTER);
	assert_int_not_equal(keys_while_watched(ROI_KEY_NOSLEEP), 0);
	assert_int_equal(keys_while_watched(ROI_KEY_SLEEP), 0);
}
#endif

static void try_scatter_limit(roi_opcode opcode, uint32_t limit)
{
	roi_sge *sge = calloc(limit + 1, sizeof(*sge));
	roi_send too_long = {.opcode = opcode, .sge = sge, .sge_count = limit + 1};

	connect_pair();
	fill(pair.b.buffer, BUFFER_SIZE, 9);
	for (uint32_t i = 0; i <= limit; i++)
		sge[i] = end_sge(&pair.a, 16 * (limit - i), 3);
	assert_int_equal(to_b(opcode, sge, limit), ROI_WC_OK);
	for (uint32_t i = 0; i < limit; i++)
		assert_memory_equal(pair.a.buffer + 16 * (limit - i), pair.b.buffer + 3 * i, 3);
	assert_int_not_equal(roi_post_send(pair.a.qp, &too_long, 1, NULL), ROI_OK);
	pair_close(&pair);
	free(sge);
}

static void reads_and_writes_reach_their_own_scatter_limits(void **state)
{
	(void)state;
	try_scatter_limit(ROI_OP_READ, limits.max_read_sge);
	try_scatter_limit(ROI_OP_WRITE, limits.max_write_sge);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		DEVICE_TEST(a_whole_space_key_is_local_and_survives_bad_addresses),
		DEVICE_TEST(a_bounded_dma_region_takes_remote_access),
		DEVICE_TEST(an_iovec_maps_with_the_reserved_key),
		DEVICE_TEST(an_alternate_key_brings_its_range_and_domain),
		DEVICE_TEST(fast_registration_joins_an_area_until_it_is_invalidated),
		DEVICE_TEST(a_queued_fast_registration_outlives_its_area),
		DEVICE_TEST(memory_management_fails_with_its_own_status),
		DEVICE_TEST(a_peer_cannot_invalidate_a_key_that_another_uses),
		DEVICE_TEST(reregistration_gives_new_keys_unless_asked),
		DEVICE_TEST(an_area_that_loses_a_piece_serves_the_others),
		DEVICE_TEST(a_window_can_be_tied_to_one_connection),
		DEVICE_TEST(a_user_buf_region_outlives_its_descriptor_and_survives_truncation),
		DEVICE_TEST(a_user_buf_area_survives_truncation),
		DEVICE_TEST(a_user_buf_iovec_survives_truncation),
		DEVICE_TEST(a_bad_user_buf_is_refused),
		DEVICE_TEST(the_key_pool_runs_dry_and_sleeping_grows_it),
#if CAN_WATCH_CALLS
		DEVICE_TEST(nosleep_makes_no_allocation_or_system_call),
#endif
		DEVICE_TEST(reads_and_writes_reach_their_own_scatter_limits),
	};

	if (roi_setting_set("key-pool", "200"))
		return 1;
	return cmocka_run_group_tests(tests, NULL, NULL);
}
