/* A correct program whose threads are ordered only by what the device tells them, for sanitizers and
 * valgrind to watch.
 *
 *   threads ADDRESS PORT server|client [racy]
 *
 * One thread takes rdma_cm's events, one takes completions, and several post. The server echoes each
 * Send. With `racy`, the client also has a race of its own. It also serves as a plug-in. */
#include <netdb.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) require(condition, #condition)

enum { POSTERS = 3, ROUNDS = 12, LONGEST = 256 << 10, DEPTH = 4 * POSTERS };

static const uint32_t lengths[] = {8, 700, 20000, LONGEST};

/* Each poster has one, at both ends. The heap leaves it uninitialised. */
struct slot {
	char sent[LONGEST], written[LONGEST], read[LONGEST], received[LONGEST];
};

struct offer {
	uint64_t address;
	uint32_t key, unused;
};

/* Made by the thread that posts, and freed by the one that takes the completion. */
struct request {
	struct slot *slot;
	sem_t *done;
	bool is_receive;
};

struct end {
	bool is_server, is_racy;
	struct rdma_cm_id *id;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	struct slot *slots;
	struct offer peer;
	sem_t echoed[POSTERS];
	int unguarded;
};

struct poster {
	struct end *end;
	pthread_t thread;
	int index;
};

static void require(bool condition, const char *text)
{
	if (!condition) {
		perror(text);
		exit(1);
	}
}

static uint64_t new_request(struct slot *slot, sem_t *done, bool is_receive)
{
	struct request *request = malloc(sizeof(*request));

	*request = (struct request){slot, done, is_receive};
	return (uintptr_t)request;
}

static void post_receive(struct end *end, struct slot *slot)
{
	struct ibv_sge sge = {(uintptr_t)slot->received, LONGEST, end->mr->lkey};
	struct ibv_recv_wr *bad, wr = {new_request(slot, NULL, true), NULL, &sge, 1};

	REQUIRE(!ibv_post_recv(end->id->qp, &wr, &bad));
}

static void post(struct end *end, enum ibv_wr_opcode opcode, int index, const char *bytes,
		 uint32_t length, sem_t *done)
{
	struct ibv_sge sge = {(uintptr_t)bytes, length, end->mr->lkey};
	struct ibv_send_wr *bad, wr = {.wr_id = new_request(&end->slots[index], done, false),
				       .sg_list = &sge,
				       .num_sge = 1,
				       .opcode = opcode,
				       .send_flags = IBV_SEND_SIGNALED,
				       .wr.rdma = {end->peer.address + index * sizeof(struct slot) +
							   offsetof(struct slot, written),
						   end->peer.key}};

	REQUIRE(!ibv_post_send(end->id->qp, &wr, &bad));
}

/* A message's every byte is its poster's index. */
static void take_message(struct end *end, struct slot *slot, uint32_t length)
{
	int index = (unsigned char)slot->received[0];

	REQUIRE(index < POSTERS && slot->received[length - 1] == index);
	if (end->is_server) {
		memcpy(end->slots[index].sent, slot->received, length);
		REQUIRE(end->slots[index].written[length - 1] == index);
	}
	post_receive(end, slot);
	if (end->is_server)
		post(end, IBV_WR_SEND, index, end->slots[index].sent, length, NULL);
	else
		sem_post(&end->echoed[index]);
}

/* It ends when every receive has been flushed. */
static void *take_completions(void *argument)
{
	struct end *end = argument;

	for (int flushed = 0; flushed < POSTERS;) {
		struct ibv_wc wc;
		struct ibv_cq *cq;
		void *context;

		REQUIRE(!ibv_req_notify_cq(end->cq, 0));
		while (ibv_poll_cq(end->cq, 1, &wc) > 0) {
			struct request *request = (void *)(uintptr_t)wc.wr_id;

			REQUIRE(wc.status == IBV_WC_SUCCESS || wc.status == IBV_WC_WR_FLUSH_ERR);
			if (request->is_receive && wc.status)
				flushed++;
			else if (request->is_receive)
				take_message(end, request->slot, wc.byte_len);
			else if (request->done)
				sem_post(request->done);
			free(request);
		}
		if (flushed < POSTERS) {
			REQUIRE(!ibv_get_cq_event(end->channel, &cq, &context) && context == end);
			ibv_ack_cq_events(cq, 1);
		}
	}
	return NULL;
}

/* Programs send bytes that they have never set. */
static void write_padding(struct poster *poster, uint32_t length, sem_t *done)
{
	char *volatile padding = malloc(length);
	char *bytes = poster->end->slots[poster->index].read;

	memcpy(bytes, padding, length);
	free(padding);
	post(poster->end, IBV_WR_RDMA_WRITE, poster->index, bytes, length, done);
	sem_wait(done);
}

static void *post_rounds(void *argument)
{
	struct poster *poster = argument;
	struct end *end = poster->end;
	struct slot *slot = &end->slots[poster->index];
	sem_t done;

	sem_init(&done, 0, 0);
	for (int round = 0; round < ROUNDS; round++) {
		uint32_t length = lengths[round % (sizeof(lengths) / sizeof(*lengths))];

		memset(slot->sent, poster->index, length);
		post(end, IBV_WR_RDMA_WRITE, poster->index, slot->sent, length, &done);
		post(end, IBV_WR_RDMA_READ, poster->index, slot->read, length, &done);
		post(end, IBV_WR_SEND, poster->index, slot->sent, length, &done);
		for (int i = 0; i < 3; i++)
			sem_wait(&done);
		sem_wait(&end->echoed[poster->index]);
		REQUIRE(!memcmp(slot->sent, slot->read, length));
		write_padding(poster, length, &done);
	}
	sem_destroy(&done);
	if (end->is_racy)
		end->unguarded++;
	return NULL;
}

static void *drive(void *argument)
{
	struct end *end = argument;
	struct poster posters[POSTERS];

	for (int i = 0; i < POSTERS; i++) {
		posters[i] = (struct poster){.end = end, .index = i};
		REQUIRE(!pthread_create(&posters[i].thread, NULL, post_rounds, &posters[i]));
	}
	for (int i = 0; i < POSTERS; i++)
		pthread_join(posters[i].thread, NULL);
	REQUIRE(!rdma_disconnect(end->id));
	return NULL;
}

static void join(struct end *end, struct rdma_cm_id *id)
{
	end->id = id;
	end->channel = ibv_create_comp_channel(id->verbs);
	end->cq = ibv_create_cq(id->verbs, 2 * DEPTH, end, end->channel, 0);
	end->slots = malloc(POSTERS * sizeof(*end->slots));

	struct ibv_qp_init_attr init = {.send_cq = end->cq,
					.recv_cq = end->cq,
					.cap = {DEPTH, DEPTH, 1, 1, 0},
					.qp_type = IBV_QPT_RC};

	REQUIRE(end->cq && !rdma_create_qp(id, NULL, &init));
	end->mr = ibv_reg_mr(id->pd, end->slots, POSTERS * sizeof(*end->slots),
			     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ);
	REQUIRE(end->mr);
	for (int i = 0; i < POSTERS; i++)
		post_receive(end, &end->slots[i]);

	struct offer offer = {(uintptr_t)end->slots, end->mr->rkey, 0};
	struct rdma_conn_param terms = {&offer, sizeof(offer), POSTERS, POSTERS, .rnr_retry_count = 7};

	REQUIRE(!(end->is_server ? rdma_accept : rdma_connect)(id, &terms));
}

static void leave(struct end *end)
{
	rdma_destroy_qp(end->id);
	REQUIRE(!ibv_dereg_mr(end->mr) && !ibv_destroy_cq(end->cq) &&
		!ibv_destroy_comp_channel(end->channel) && !rdma_destroy_id(end->id));
	free(end->slots);
}

/* It starts before `end` is filled in, and learns of it from an event. */
static void *take_events(void *events)
{
	pthread_t completer = 0, driver = 0;

	for (;;) {
		struct rdma_cm_event *event;

		REQUIRE(!rdma_get_cm_event(events, &event));

		struct rdma_cm_id *id = event->id;
		struct end *end = id->context;
		enum rdma_cm_event_type type = event->event;

		if (type == RDMA_CM_EVENT_ESTABLISHED && !end->is_server)
			memcpy(&end->peer, event->param.conn.private_data, sizeof(end->peer));
		rdma_ack_cm_event(event);
		if (type == RDMA_CM_EVENT_ADDR_RESOLVED) {
			REQUIRE(!rdma_resolve_route(id, 30000));
		} else if (type == RDMA_CM_EVENT_ROUTE_RESOLVED ||
			   type == RDMA_CM_EVENT_CONNECT_REQUEST) {
			join(end, id);
		} else if (type == RDMA_CM_EVENT_ESTABLISHED) {
			REQUIRE(!pthread_create(&completer, NULL, take_completions, end));
			REQUIRE(end->is_server || !pthread_create(&driver, NULL, drive, end));
		} else {
			REQUIRE(type == RDMA_CM_EVENT_DISCONNECTED);
			if (end->is_server)
				rdma_disconnect(id);
			else
				pthread_join(driver, NULL);
			pthread_join(completer, NULL);
			leave(end);
			return NULL;
		}
	}
}

int run(int argc, char **argv)
{
	struct rdma_event_channel *events = rdma_create_event_channel();
	struct addrinfo *address;
	struct rdma_cm_id *id;
	pthread_t thread;

	REQUIRE(argc >= 4 && events && !getaddrinfo(argv[1], argv[2], NULL, &address));
	REQUIRE(!pthread_create(&thread, NULL, take_events, events));

	struct end *end = malloc(sizeof(*end));

	*end = (struct end){.is_server = !strcmp(argv[3], "server"), .is_racy = argc > 4};
	for (int i = 0; i < POSTERS; i++)
		sem_init(&end->echoed[i], 0, 0);
	REQUIRE(!rdma_create_id(events, &id, end, RDMA_PS_TCP));
	if (end->is_server)
		REQUIRE(!rdma_bind_addr(id, address->ai_addr) && !rdma_listen(id, 1));
	else
		REQUIRE(!rdma_resolve_addr(id, NULL, address->ai_addr, 30000));
	pthread_join(thread, NULL);
	if (end->is_server)
		rdma_destroy_id(id);
	rdma_destroy_event_channel(events);
	freeaddrinfo(address);
	free(end);
	return puts("done") < 0;
}

int main(int argc, char **argv)
{
	return run(argc, argv);
}
