/* The program that a hostile peer talks to: a listener, and three regions of which the peer may write
 * one, read two, and never reach the third. */
#ifndef ROI_TESTS_VICTIM_H
#define ROI_TESTS_VICTIM_H

#include "fuzz.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <roi/roi.h>
#include <unistd.h>

#define OK(call) \
	((call) == ROI_OK ? (void)0 : (fprintf(stderr, "%s: %s\n", #call, roi_last_error()), abort()))

enum { REMOTE_RIGHTS = ROI_ACCESS_REMOTE_WRITE | ROI_ACCESS_REMOTE_READ | ROI_ACCESS_REMOTE_ATOMIC };
enum region { OPEN, READ_ONLY, FOREIGN, REGIONS };
enum { REGION_SIZE = 40000, REGION_IOVA = 0x1000, PATIENCE_MS = 20000, DEPTH = 8 };

/* What fills the region of another protection domain. */
static const uint8_t secret[8] = {0x9e, 0x37, 0x79, 0xb9, 0x7f, 0x4a, 0x7c, 0x15};

static roi_client *client;
static roi_device *device;
static roi_pd *pd, *foreign_pd;
static uint16_t listening_port;
static uint8_t *memory[REGIONS], *pristine;
static roi_mr *regions[REGIONS];

static struct sockaddr_in loopback(uint16_t port)
{
	return (struct sockaddr_in){.sin_family = AF_INET,
				    .sin_port = htons(port),
				    .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

/* Closing leaves nothing behind, so that a long run does not use up the ports. */
static int tune(int fd)
{
	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
	setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
	return fd;
}

static int connect_to(uint16_t port)
{
	struct sockaddr_in address = loopback(port);
	int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);

	REQUIRE(fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address) == 0);
	return tune(fd);
}

static void register_region(enum region region, roi_pd *domain, uint32_t access)
{
	memory[region] = malloc(REGION_SIZE);
	REQUIRE(memory[region]);
	memcpy(memory[region], pristine, REGION_SIZE);
	OK(roi_mr_register(domain,
			   &ROI_STRUCT(roi_mr_attr, .address = memory[region], .length = REGION_SIZE,
				       .access = access, .flags = ROI_MR_IOVA, .iova = REGION_IOVA),
			   &regions[region]));
}

static void start_listening(void)
{
	struct sockaddr_in any_port = loopback(0);
	roi_connection_info info = {.size = sizeof info};
	static roi_connection *listener;

	OK(roi_connection_create(device, &(roi_connection_attr){.size = sizeof(roi_connection_attr)},
				 &listener));
	OK(roi_connection_bind(listener, (struct sockaddr *)&any_port));
	OK(roi_connection_listen(listener, 0));
	OK(roi_connection_query(listener, &info));
	listening_port = ntohs(((struct sockaddr_in *)&info.local)->sin_port);
}

static roi_cq *create_cq(void)
{
	roi_cq *cq;

	OK(roi_cq_create(device, &ROI_STRUCT(roi_cq_attr, .entries = 4 * DEPTH), &cq));
	return cq;
}

static roi_qp *create_qp(roi_pd *domain, roi_cq *cq, roi_qp_type type)
{
	roi_qp *qp;

	OK(roi_qp_create(domain,
			 &ROI_STRUCT(roi_qp_attr, .type = type, .send_cq = cq, .receive_cq = cq,
				     .send_requests = DEPTH, .receive_requests = DEPTH, .send_sge = 2,
				     .receive_sge = 2),
			 &qp));
	return qp;
}

static void set_up_victim(void)
{
	uint32_t all = ROI_ACCESS_LOCAL_WRITE | REMOTE_RIGHTS;

	setenv("ROI_LINK", "tcp", 1);
	setenv("ROI_INTERFACE", "lo", 1);
	setenv("ROI_LOG", "off", 0);
	setenv("ROI_RECEIVE_TIMEOUT_MS", "1", 1);
	OK(roi_attach(&ROI_CLIENT(.name = "fuzz"), &client));
	OK(roi_device_open(client, "roi0", &device));
	OK(roi_pd_create(device, &pd));
	OK(roi_pd_create(device, &foreign_pd));
	pristine = calloc(1, REGION_SIZE);
	REQUIRE(pristine);
	register_region(OPEN, pd, all);
	register_region(READ_ONLY, pd, ROI_ACCESS_LOCAL_WRITE | ROI_ACCESS_REMOTE_READ);
	register_region(FOREIGN, foreign_pd, all);
	for (size_t at = 0; at < REGION_SIZE; at += sizeof secret)
		memcpy(memory[FOREIGN] + at, secret, sizeof secret);
	start_listening();
}

static void substitute(uint8_t *bytes, size_t size, const char *word, uint32_t value)
{
	value = htonl(value);
	for (uint8_t *at = bytes; (at = memmem(at, size - (size_t)(at - bytes), word, 4)); at += 4)
		memcpy(at, &value, sizeof value);
}

static void substitute_keys(uint8_t *bytes, size_t size)
{
	for (int i = 0; i < REGIONS; i++)
		substitute(bytes, size, (char[]){'K', 'E', 'Y', '0' + i},
			   roi_mr_remote_key(regions[i]));
}

static void expect_memory_intact(void)
{
	REQUIRE(memcmp(memory[READ_ONLY], pristine, REGION_SIZE) == 0);
	REQUIRE(memcmp(memory[FOREIGN], secret, sizeof secret) == 0);
	REQUIRE(memcmp(memory[FOREIGN], memory[FOREIGN] + sizeof secret, REGION_SIZE - sizeof secret) ==
		0);
	memset(memory[OPEN], 0, REGION_SIZE);
}

#endif
