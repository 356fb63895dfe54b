/* Regions, windows and mapped iovecs. */
#include "memory_pair.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { LENGTH = 5000 };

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
		DEVICE_TEST(reregistration_gives_new_keys_unless_asked),
		DEVICE_TEST(a_window_can_be_tied_to_one_connection),
		DEVICE_TEST(reads_and_writes_reach_their_own_scatter_limits),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
