/* Other processes' buffers, which are reached through a descriptor. */
#include "memory_pair.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

enum { FILE_SIZE = 1 << 18, OFFSET = 70001, LENGTH = 5000 };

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

int main(void)
{
	const struct CMUnitTest tests[] = {
		DEVICE_TEST(a_user_buf_region_outlives_its_descriptor_and_survives_truncation),
		DEVICE_TEST(a_user_buf_area_survives_truncation),
		DEVICE_TEST(a_user_buf_iovec_survives_truncation),
		DEVICE_TEST(a_bad_user_buf_is_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
