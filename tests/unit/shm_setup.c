/* Who gets a shared-memory link, and what one leaves behind. */
#include "shm_support.h"

#include <dirent.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/un.h>

enum { OTHER_USER = 4321, NAME_AT = 2, SECRET_AT = 16 };

struct offer {
	struct shm_invitation *invitation;
	uint8_t option[SHM_OPTION_SIZE];
};

static struct offer invite(void)
{
	struct offer offer;

	assert_int_equal(shm_invite(0, offer.option, &offer.invitation), ROI_OK);
	return offer;
}

static bool become_other_user(void)
{
	return !setresuid(OTHER_USER, OTHER_USER, OTHER_USER);
}

static bool enter_other_network(void)
{
	return !unshare(CLONE_NEWNET);
}

static bool enter_unmapped_user_namespace(void)
{
	return !unshare(CLONE_NEWUSER);
}

static bool forbid_large_files(void)
{
	return !setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, 4096});
}

static void expect_refusal(bool (*change)(void), roi_status status, const char *words)
{
	struct offer offer = invite();
	struct child child = start_child();
	struct link *link;

	if (!child.pid) {
		if (!change())
			_exit(CANNOT_RUN);
		REQUIRE(shm_take_up(0, offer.option, SHM_OPTION_SIZE, &link) == status);
		REQUIRE(strstr(error_message(), words));
		_exit(0);
	}
	hear_go(&child);
	assert_int_equal(shm_complete(offer.invitation, &link), ROI_DENIED);
	expect_success(&child);
}

static void another_user_is_refused(void **state)
{
	(void)state;
	expect_refusal(become_other_user, ROI_DENIED, "this process to user 4321");
}

static void another_network_namespace_is_refused(void **state)
{
	(void)state;
	expect_refusal(enter_other_network, ROI_UNREACHABLE, "network namespace");
}

__attribute__((unused)) static void an_unmapped_user_is_refused(void **state)
{
	(void)state;
	expect_refusal(enter_unmapped_user_namespace, ROI_DENIED, "user namespace");
}

static void a_file_size_limit_raises_no_signal(void **state)
{
	(void)state;
	expect_refusal(forbid_large_files, ROI_NO_RESOURCES, "file size limit");
}

/* Leaves less than a link needs. */
static void fill_address_space(void)
{
	REQUIRE(!setrlimit(RLIMIT_AS, &(struct rlimit){1 << 30, 1 << 30}));
	while (mmap(NULL, SHM_MAPPING_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) !=
	       MAP_FAILED)
		continue;
}

/* The sanitizers need more address space than any limit gives. */
__attribute__((unused)) static void a_lack_of_room_shows_before_the_stream_is_left(void **state)
{
	struct child child = start_child();
	struct link *link;

	(void)state;
	if (!child.pid) {
		struct offer early = invite(), late = invite();

		REQUIRE(shm_take_up(0, early.option, SHM_OPTION_SIZE, &link) == ROI_OK);
		fill_address_space();
		REQUIRE(shm_take_up(0, late.option, SHM_OPTION_SIZE, &link) == ROI_NO_RESOURCES);
		REQUIRE(shm_invite(0, late.option, &late.invitation) == ROI_NO_RESOURCES);
		REQUIRE(shm_complete(early.invitation, &link) == ROI_OK);
		_exit(0);
	}
	expect_success(&child);
}

__attribute__((unused)) static void most_of_a_limit_is_left_to_the_program(void **state)
{
	enum { LIMIT = 256 << 20 };
	struct child child = start_child();
	struct offer offer;
	size_t links = 0;

	(void)state;
	if (!child.pid) {
		REQUIRE(!setrlimit(RLIMIT_AS, &(struct rlimit){LIMIT, LIMIT}));
		while (shm_invite(0, offer.option, &offer.invitation) == ROI_OK)
			links++;
		REQUIRE(links > 32 && links <= LIMIT / 4 / SHM_MAPPING_SIZE);
		shm_abandon(offer.invitation);
		REQUIRE(shm_invite(0, offer.option, &offer.invitation) == ROI_OK);
		_exit(0);
	}
	expect_success(&child);
}

static void another_layout_is_refused(void **state)
{
	struct offer offer = invite();
	struct link *link;

	(void)state;
	assert_int_equal(shm_take_up(0, offer.option, SHM_OPTION_SIZE - 1, &link), ROI_BAD_VERSION);
	offer.option[0]++;
	assert_int_equal(shm_take_up(0, offer.option, SHM_OPTION_SIZE, &link), ROI_BAD_VERSION);
	shm_abandon(offer.invitation);
}

static int make_memory(off_t size, int seals)
{
	int memory = memfd_create("test", MFD_ALLOW_SEALING);

	REQUIRE(memory >= 0 && !ftruncate(memory, size) && !fcntl(memory, F_ADD_SEALS, seals));
	return memory;
}

/* Acts as a responder that makes none of a responder's checks. */
static void deliver(const uint8_t *option, int memory)
{
	struct sockaddr_un address = {AF_UNIX, "\0roi-shm-"};
	char *end = address.sun_path + 1 + strlen(address.sun_path + 1);
	alignas(struct cmsghdr) uint8_t control[CMSG_SPACE(sizeof(memory))] = {0};
	struct iovec secret = {(void *)(option + SECRET_AT), SHM_OPTION_SIZE - SECRET_AT};
	struct msghdr message = {NULL, 0, &secret, 1, control, sizeof(control), 0};
	struct cmsghdr *header = CMSG_FIRSTHDR(&message);
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);

	for (int i = NAME_AT; i < SECRET_AT; i++)
		end += snprintf(end, 3, "%02x", option[i]);
	header->cmsg_len = CMSG_LEN(sizeof(memory));
	header->cmsg_level = SOL_SOCKET;
	header->cmsg_type = SCM_RIGHTS;
	memcpy(CMSG_DATA(header), &memory, sizeof(memory));
	REQUIRE(!connect(fd, (struct sockaddr *)&address, (socklen_t)(end - (char *)&address)));
	REQUIRE(sendmsg(fd, &message, 0) > 0);
	close(fd);
	close(memory);
}

static roi_status complete_with(int memory)
{
	struct offer offer = invite();
	struct link *link;
	roi_status status;

	deliver(offer.option, memory);
	status = shm_complete(offer.invitation, &link);
	if (!status)
		link->ops->destroy(link);
	return status;
}

static void memory_that_could_fault_is_refused(void **state)
{
	(void)state;
	assert_int_equal(complete_with(make_memory(SHM_MAPPING_SIZE, F_SEAL_SHRINK)), ROI_OK);
	assert_int_equal(complete_with(make_memory(SHM_MAPPING_SIZE, 0)), ROI_PROTOCOL_ERROR);
	assert_int_equal(complete_with(make_memory(4096, F_SEAL_SHRINK)), ROI_PROTOCOL_ERROR);
	assert_int_equal(complete_with(open("/dev/zero", O_RDWR)), ROI_PROTOCOL_ERROR);
}

static void another_user_with_the_secret_is_refused(void **state)
{
	struct offer offer = invite();
	struct child child = start_child();
	struct link *link;

	(void)state;
	if (!child.pid) {
		if (!become_other_user())
			_exit(CANNOT_RUN);
		deliver(offer.option, make_memory(SHM_MAPPING_SIZE, F_SEAL_SHRINK));
		_exit(0);
	}
	hear_go(&child);
	assert_int_equal(shm_complete(offer.invitation, &link), ROI_DENIED);
	expect_success(&child);
}

static void a_stranger_ahead_in_the_queue_is_dropped(void **state)
{
	struct offer offer = invite(), guess = offer;
	struct link *initiator, *responder;
	struct arrival arrival;

	(void)state;
	guess.option[SHM_OPTION_SIZE - 1] ^= 1;
	deliver(guess.option, make_memory(SHM_MAPPING_SIZE, F_SEAL_SHRINK));
	assert_int_equal(shm_take_up(0, offer.option, SHM_OPTION_SIZE, &responder), ROI_OK);
	assert_int_equal(shm_complete(offer.invitation, &initiator), ROI_OK);
	assert_int_equal(send_numbered(responder, 7, 100, 0), LINK_DONE);
	assert_int_equal(initiator->ops->receive(initiator, &arrival), LINK_DONE);
	assert_true(is_numbered(&arrival, 7));
	initiator->ops->destroy(initiator);
	responder->ops->destroy(responder);
}

static int count_descriptors(void)
{
	DIR *directory = opendir("/proc/self/fd");
	int count = 0;

	assert_non_null(directory);
	while (readdir(directory))
		count++;
	closedir(directory);
	return count;
}

static void a_link_is_one_descriptor_and_no_file(void **state)
{
	int before = count_descriptors();
	struct sockaddr_un name = {.sun_path = "?"};
	struct link *initiator, *responder;
	struct shm_lane *lanes;

	(void)state;
	make_pair(&initiator, &responder);
	assert_int_equal(count_descriptors(), before + 2);
	assert_int_equal(find_mappings(&lanes), 2); /* of a memfd, which no directory names */
	assert_int_equal(
		getsockname(initiator->fd, (struct sockaddr *)&name, &(socklen_t){sizeof(name)}), 0);
	assert_int_equal(name.sun_path[0], '\0');
	initiator->ops->destroy(initiator);
	responder->ops->destroy(responder);
	assert_int_equal(count_descriptors(), before);
	assert_int_equal(find_mappings(&lanes), 0);
}

static void a_forked_child_has_no_mapping(void **state)
{
	struct link *initiator, *responder;
	struct shm_lane *lanes;
	struct child child;

	(void)state;
	make_pair(&initiator, &responder);
	child = start_child();
	if (!child.pid)
		_exit(find_mappings(&lanes));
	initiator->ops->destroy(initiator);
	responder->ops->destroy(responder);
	expect_success(&child);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(another_user_is_refused),
		cmocka_unit_test(another_network_namespace_is_refused),
#ifndef __SANITIZE_THREAD__ /* its thread keeps a process out of a new user namespace */
		cmocka_unit_test(an_unmapped_user_is_refused),
#endif
		cmocka_unit_test(a_file_size_limit_raises_no_signal),
#if !defined __SANITIZE_THREAD__ && !defined __SANITIZE_ADDRESS__
		cmocka_unit_test(a_lack_of_room_shows_before_the_stream_is_left),
		cmocka_unit_test(most_of_a_limit_is_left_to_the_program),
#endif
		cmocka_unit_test(another_layout_is_refused),
		cmocka_unit_test(memory_that_could_fault_is_refused),
		cmocka_unit_test(another_user_with_the_secret_is_refused),
		cmocka_unit_test(a_stranger_ahead_in_the_queue_is_dropped),
		cmocka_unit_test(a_link_is_one_descriptor_and_no_file),
		cmocka_unit_test(a_forked_child_has_no_mapping),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
