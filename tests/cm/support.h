/* Ends of rdma_cm connections over loopback. Every helper fails the test if its step fails. */
#ifndef TESTS_CM_SUPPORT_H
#define TESTS_CM_SUPPORT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

enum { PATIENCE_MS = 20000, QUEUE_DEPTH = 16, BUFFER_BYTES = 1024 };

#define assert_ok(call) assert_int_equal((call) == 0 ? 0 : errno, 0)
#define assert_fails(call, error) assert_int_equal((call) == -1 ? errno : 0, error)

union ip {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

struct end {
	struct rdma_event_channel *channel;
	struct rdma_cm_id *id;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	char buffer[BUFFER_BYTES];
};

/* The server has a channel of its own. */
struct pair {
	struct end listener, server, client;
};

/* A copy of an event that has been acknowledged. */
struct event {
	struct rdma_cm_id *id, *listen_id;
	int status;
	struct rdma_conn_param conn;
	struct rdma_ud_param ud;
	uint8_t private_length;
	uint8_t private_data[256];
};

bool is_iwarp(void);
bool is_sctp(void);
union ip ip(const char *text, uint16_t port);
uint16_t port_of(const struct end *end);
/* Below those that roi and the kernel choose, so that other programs do not come upon it meanwhile. */
uint16_t quiet_port(void);

bool is_readable(int fd, int timeout_ms);
struct event expect(const struct end *end, enum rdma_cm_event_type type);

void end_open(struct end *end, enum rdma_port_space space);
/* Gives 0 or an errno. */
int open_bound(struct end *end, enum rdma_port_space space, const char *host, uint16_t port,
	       bool reuses);
void listen_at(struct end *end, enum rdma_port_space space, const char *host, uint16_t port);
void end_listen(struct end *end, const char *address);
void end_resolve(struct end *end, const char *address, uint16_t port);
void end_add_qp(struct end *end);
/* Takes the listener's next request as `server`, with a queue pair. */
struct event end_take_request(struct end *server, const struct end *listener);
void end_close(struct end *end);

/* Leaves the client ready to connect to a listener on 127.0.0.1. */
void pair_prepare(struct pair *pair, enum rdma_port_space space);
/* Connects the client and accepts it. */
void pair_join(struct pair *pair);
void pair_connect(struct pair *pair);
void pair_close(struct pair *pair);

void post_receive(struct end *end);
void post_text(struct end *end, const char *text);
void post_datagram(struct end *from, struct rdma_ud_param *to, const char *text);
struct ibv_wc next_completion(struct end *end);
/* Sends a message and checks that it arrives. */
void pass_message(struct end *from, struct end *to);

/* Each runs one group of tests, and gives the number that failed. */
int test_addresses(void);
int test_channels(void);
int test_connections(void);
int test_datagrams(void);
int test_files(void);
int test_ports(void);
int test_processes(void);

#endif
