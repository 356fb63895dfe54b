/* What the native tests share. Each test gets a fresh client, device and domain, and must free all
 * that it makes: closing the device checks that. */
#ifndef ROI_TESTS_NATIVE_SUPPORT_H
#define ROI_TESTS_NATIVE_SUPPORT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <netinet/in.h>
#include <roi/roi.h>
#include <semaphore.h>
#include <string.h>

enum {
	PATIENCE_MS = 20000, /* for what must come */
	SKIPPED = 77,	     /* an exit status */
	BUFFER_SIZE = 1 << 16,
	ALL_RIGHTS = ROI_ACCESS_LOCAL_WRITE | ROI_ACCESS_REMOTE_WRITE | ROI_ACCESS_REMOTE_READ,
};

extern roi_client *client;
extern roi_device *device;
extern roi_device_attr limits;
extern roi_pd *pd;

/* An address of this host at which the device can be reached: loopback, if it has that. */
extern char home[INET_ADDRSTRLEN];
extern roi_route home_route;

int open_device(void **state);
int close_device(void **state);
#define DEVICE_TEST(test) cmocka_unit_test_setup_teardown(test, open_device, close_device)

#define OK(call) EXPECT(ROI_OK, call)
#define EXPECT(status, call) expect_status(status, call, #call, __FILE__, __LINE__)
void expect_status(roi_status wanted, roi_status got, const char *call, const char *file, int line);
void assert_error_names(const char *text);

/* Skips the test unless the device has these of enum roi_device_flags. */
void need(uint32_t flags);
void need_dma_regions(void);

/* For what a device's flags do not tell. */
void need_soft_driver(void);

struct end {
	roi_cq *cq;
	roi_qp *qp;
	roi_connection *connection;
	struct end *peer; /* once pair_connect() has joined them */
	roi_mr *mr;
	uint8_t *buffer; /* BUFFER_SIZE zeros, with ALL_RIGHTS */
};

struct pair {
	struct end a, b;
};

/* `cq` may be NULL, or the attributes to use but for their entries. */
void end_open(struct end *end, roi_qp_type type, const roi_cq_attr *cq);
void end_close(struct end *end);
roi_sge end_sge(const struct end *end, size_t offset, uint32_t length);

roi_connection *listen_at_home(uint16_t *port);
uint16_t port_of(roi_connection *connection);
struct sockaddr_in ipv4_address(const char *text, uint16_t port);

/* Takes events until this one comes for `connection`, or for any if that is NULL. */
roi_event await_event(roi_event_code code, roi_connection *connection);

void pair_connect(struct pair *pair);
void pair_open(struct pair *pair, roi_qp_type type);
void pair_close(struct pair *pair);

void post_receive(struct end *end, roi_sge sge);
void post_send(struct end *end, roi_sge sge);
roi_completion next_completion(roi_cq *cq);

/* Posts a signalled request, and returns how it ended. */
roi_wc_status perform(struct end *end, roi_send request);
roi_wc_status transfer(struct end *end, roi_opcode opcode, roi_sge local, uint64_t address,
		       uint32_t key);

void fill(void *bytes, size_t length, unsigned seed);
bool comes_within(sem_t *signal, int milliseconds);
bool readable_within(int fd, int milliseconds);

/* Runs `body` in a child of fork(), and returns what waitpid() reports. */
int run_in_child(int (*body)(void));

/* Runs `program inside` in a new network namespace. If it cannot, it returns an exit status. */
int restart_in_namespace(const char *program);

#endif
