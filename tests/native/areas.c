/* Areas, with fast registration and invalidation. */
#include "memory_pair.h"

#include <sys/mman.h>
#include <unistd.h>

enum { LENGTH = 5000 };

static roi_area *area;
static roi_mr *mr;

/* An area, a key to register it with, and the pair. */
static void set_up(struct iovec *iov, uint32_t count)
{
	OK(roi_area_map(device, &ROI_STRUCT(roi_area_attr, .iov = iov, .iov_count = count), &area));
	OK(roi_mr_allocate(pd, ROI_KEY_SLEEP, &mr));
	connect_pair();
}

static void tear_down(void)
{
	pair_close(&pair);
	OK(roi_mr_deregister(mr));
	OK(roi_area_unmap(area));
}

static roi_wc_status invalidate(uint32_t key)
{
	return perform(&pair.b, (roi_send){.opcode = ROI_OP_INVALIDATE, .invalidate = {key}});
}

static void fast_registration_joins_an_area_until_it_is_invalidated(void **state)
{
	static uint8_t first[100], second[LENGTH];
	struct iovec iov[] = {{second + 1, LENGTH - 1}, {first, sizeof(first)}};

	(void)state;
	need(ROI_HCA_FAST_REGISTER);
	set_up(iov, 2);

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
	tear_down();
}

static void a_queued_fast_registration_outlives_its_area(void **state)
{
	static uint8_t wanted[16], other[16];
	struct iovec iov[] = {{wanted + 8, 8}, {wanted, 8}}, decoy[] = {{other, 8}, {other + 8, 8}};

	(void)state;
	need(ROI_HCA_FAST_REGISTER);
	set_up(iov, 2);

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
	tear_down();
}

static void memory_management_fails_with_its_own_status(void **state)
{
	static uint8_t bytes[8];

	(void)state;
	need(ROI_HCA_FAST_REGISTER);
	EXPECT(ROI_BAD_ADDRESS,
	       roi_area_map(device,
			    &ROI_STRUCT(roi_area_attr, .iov = &(struct iovec){NULL, 8}, .iov_count = 1),
			    &area));
	set_up(&(struct iovec){bytes, 8}, 1);
	assert_int_equal(fast_register(mr, area, 1), ROI_WC_OK);
	assert_int_equal(fast_register(mr, area, 2), ROI_WC_MEM_MGT_OP_ERR);
	reconnect_pair();
	assert_int_equal(invalidate(roi_key_with_tag(roi_mr_remote_key(mr), 9)), ROI_WC_MEM_MGT_OP_ERR);
	tear_down();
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

	(void)state;
	need_soft_driver();
	set_up(&(struct iovec){bytes, 8}, 1);
	pair_open(&other, ROI_QP_RC);

	uint32_t key = roi_key_with_tag(roi_mr_remote_key(mr), 1);
	assert_int_equal(fast_register(mr, area, 1), ROI_WC_OK);
	assert_int_equal(write_from_a(0x1000, key, 8), ROI_WC_OK);
	assert_int_not_equal(send_with_invalidate(&other, key), ROI_WC_OK);
	assert_int_equal(write_from_a(0x1000, key, 8), ROI_WC_OK);
	assert_int_equal(send_with_invalidate(&pair, key), ROI_WC_OK);
	assert_int_equal(write_from_a(0x1000, key, 8), ROI_WC_REMOTE_ACCESS_ERR);
	pair_close(&other);
	tear_down();
}

static void an_area_that_loses_a_piece_serves_the_others(void **state)
{
	size_t page = (size_t)getpagesize();
	uint8_t *pages =
		mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct iovec iov[] = {{pages + page, 8}, {pages, 8}};

	(void)state;
	need_soft_driver();
	set_up(iov, 2);

	uint32_t key = roi_key_with_tag(roi_mr_remote_key(mr), 1);
	assert_int_equal(fast_register(mr, area, 1), ROI_WC_OK);
	munmap(pages, page);
	assert_int_equal(write_from_a(0x1000, key, 8), ROI_WC_OK);
	assert_int_equal(write_from_a(0x1008, key, 8), ROI_WC_REMOTE_ACCESS_ERR);
	tear_down();
	munmap(pages + page, page);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		DEVICE_TEST(fast_registration_joins_an_area_until_it_is_invalidated),
		DEVICE_TEST(a_queued_fast_registration_outlives_its_area),
		DEVICE_TEST(memory_management_fails_with_its_own_status),
		DEVICE_TEST(a_peer_cannot_invalidate_a_key_that_another_uses),
		DEVICE_TEST(an_area_that_loses_a_piece_serves_the_others),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
