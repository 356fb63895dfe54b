#include "model.h"

#include "harm.h"

#include <arpa/inet.h>

/* A request's id is its side's address, with the slot and the kind of queue in the low bits. */
#define RECEIVE_BIT DEPTH
#define ID_BITS (2 * DEPTH - 1)

struct commons commons;
static _Thread_local uint64_t generator;

void seed_thread(uint64_t seed)
{
	generator = seed;
}

/* SplitMix64. */
uint32_t below(uint32_t bound)
{
	uint64_t z = generator += 0x9e3779b97f4a7c15u;
	z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
	z = (z ^ z >> 27) * 0x94d049bb133111ebu;
	return (uint32_t)((z ^ z >> 31) % bound);
}

static uint32_t random_length(void)
{
	const uint32_t bounds[] = {2, 64, 64, 64, 300, 300, 5000, 5000, 70000, LONGEST};
	return below(bounds[below(COUNT(bounds))]);
}

/* Cuts a range into up to three entries, empty ones included. */
static int cut(struct ibv_sge list[3], const uint8_t *start, uint32_t length, uint32_t key)
{
	int count = 1 + (int)below(3);
	for (int i = 0; i < count; i++) {
		uint32_t part = i == count - 1 ? length : below(length + 1);
		list[i] = (struct ibv_sge){(uintptr_t)start, part, key};
		start += part;
		length -= part;
	}
	return count;
}

static bool fetches(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ||
	       opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
}

static bool takes_receive(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM ||
	       opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static unsigned fence_for(const struct side *side, const struct posted *next)
{
	for (uint32_t i = side->completed; i != side->posted; i++) {
		const struct posted *earlier = &side->requests[i % DEPTH];
		if (fetches(earlier->opcode) && earlier->remote_at < next->remote_at + next->length &&
		    next->remote_at < earlier->remote_at + earlier->length)
			return IBV_SEND_FENCE;
	}
	return 0;
}

static void plan_transmission(struct side *side, const struct posted *plan, struct request *request)
{
	struct side *peer = side->peer;
	uint32_t from = below(POOL_SIZE - plan->length);
	bool is_write = plan->opcode == IBV_WR_RDMA_WRITE || plan->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;

	request->entries = cut(request->list, commons.pool + from, plan->length, commons.mr->lkey);
	request->immediate = from;
	if (plan->length <= side->end.shape.inline_size && below(2))
		request->flags |= IBV_SEND_INLINE;
	if (is_write && !plan->doomed)
		memcpy(peer->target_model + plan->remote_at, commons.pool + from, plan->length);
	if (takes_receive(plan->opcode) && !plan->doomed)
		peer->messages[peer->messages_sent++ % COUNT(peer->messages)] =
			(struct message){is_write, plan->opcode != IBV_WR_SEND, from, plan->length};
}

static void plan_atomic(struct side *side, struct posted *plan, struct request *request)
{
	uint8_t *word = side->peer->target_model + plan->remote_at;
	uint64_t value;
	memcpy(&value, word, sizeof(value));
	if (plan->opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
		request->compare = value + below(2);
		request->swap = ~value * 3;
		value = request->compare == value ? request->swap : value;
	} else if (below(2)) {
		request->add = (uint64_t)below(UINT32_MAX) << 20;
		value += request->add;
	} else {
		static const uint64_t counter = (uintptr_t)&commons.counter;
		plan->counts = true;
		request->add = 1;
		request->remote = &counter;
		request->rkey = commons.mr->rkey;
		commons.additions_posted++;
	}
	memcpy(word, &value, sizeof(value));
}

static void post_plan(struct side *side, struct posted plan)
{
	uint32_t slot = side->posted % DEPTH;
	struct ibv_sge list[3];
	struct request request = {
		.opcode = plan.opcode,
		.id = (uintptr_t)side | slot,
		.list = list,
		.remote_at = plan.remote_at,
		.rkey = plan.doomed ? ~side->peer->end.rkey : 0,
		.qkey = plan.doomed ? QKEY + 1 : side->qkey,
		.flags = plan.opcode == IBV_WR_RDMA_READ ? 0 : fence_for(side, &plan),
		.unsignalled = !plan.signalled,
	};
	if (fetches(plan.opcode)) {
		uint8_t *result = side->buffers->results[slot];
		memcpy(side->result_models[slot], side->peer->target_model + plan.remote_at,
		       plan.length);
		request.entries = cut(list, result, plan.length, side->end.mr->lkey);
		if (plan.is_folded) {
			list[0].length = plan.length / 2;
			list[1] = list[0];
			request.entries = 2;
		} else if (plan.opcode != IBV_WR_RDMA_READ) {
			list[0].length = 8;
			request.entries = 1;
			plan_atomic(side, &plan, &request);
		}
	} else {
		plan_transmission(side, &plan, &request);
	}
	side->requests[side->posted++ % DEPTH] = plan;
	HERE(accepted(post_request(&side->end, request)));
}

/* Whether the next message is sure to be delivered, after posting its receive if that takes one. */
static bool provide_receive(struct side *sink)
{
	if (is_reliable(sink))
		return true;
	if (sink->receives_posted == sink->messages_sent)
		post_one_receive(sink);
	return sink->receives_posted != sink->messages_sent;
}

static enum ibv_wr_opcode random_opcode(struct side *side)
{
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_SEND,	   IBV_WR_SEND_WITH_IMM,	IBV_WR_RDMA_WRITE,
		IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM,	IBV_WR_RDMA_READ,
		IBV_WR_RDMA_READ,  IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP,
	};

	for (;;) {
		enum ibv_wr_opcode opcode = opcodes[below(is_datagram(side) ? 2 : COUNT(opcodes))];

		if (fetches(opcode) ? is_reliable(side)
				    : !takes_receive(opcode) || provide_receive(side->peer))
			return opcode;
	}
}

void post_random_request(struct side *side, bool signalled)
{
	uint32_t outstanding = side->posted - side->completed;
	if (outstanding == DEPTH || (is_datagram(side) && !provide_receive(side->peer)))
		return;
	struct posted plan = {.opcode = random_opcode(side),
			      .signalled = signalled || outstanding == DEPTH - 1,
			      .length = random_length()};
	if (is_datagram(side))
		plan.length %= LONGEST_DATAGRAM + 1;
	/* Half start near the front, so that requests overlap often. */
	plan.remote_at = below(below(2) ? 64 : TARGET_SIZE - LONGEST);
	if (fetches(plan.opcode) && plan.opcode != IBV_WR_RDMA_READ) {
		plan.remote_at &= ~7u;
		plan.length = 8;
	}
	post_plan(side, plan);
}

void post_doomed_request(struct side *side)
{
	struct posted plan = {.opcode = is_reliable(side) && below(2) ? IBV_WR_RDMA_READ
								      : IBV_WR_RDMA_WRITE,
			      .doomed = true,
			      .length = 1 + random_length()};
	if (is_datagram(side))
		plan = (struct posted){
			.opcode = IBV_WR_SEND, .doomed = true, .signalled = true, .length = 1};
	if (side->posted - side->completed < DEPTH)
		post_plan(side, plan);
}

void post_folded_read(struct side *side)
{
	if (side->posted - side->completed < DEPTH && is_reliable(side))
		post_plan(side, (struct posted){.opcode = IBV_WR_RDMA_READ,
						.signalled = true,
						.is_folded = true,
						.length = LONGEST});
}

void post_marker(struct side *side)
{
	if (side->posted - side->completed < DEPTH && provide_receive(side->peer))
		post_plan(side, (struct posted){.opcode = IBV_WR_SEND, .signalled = true});
}

void post_one_receive(struct side *side)
{
	struct ibv_sge list[3];
	uint32_t slot = side->receives_posted % DEPTH;
	if (side->receives_posted - side->receives_completed == DEPTH)
		return;
	side->receives_posted++;
	receive(&side->end, .id = (uintptr_t)side | RECEIVE_BIT | slot, .list = list,
		.entries = cut(list, side->buffers->inbox[slot], LONGEST, side->end.mr->lkey));
}

static void take_receive(struct side *side, uint32_t slot, const struct ibv_wc *wc)
{
	check(side->receives_completed != side->receives_posted &&
		      slot == side->receives_completed++ % DEPTH,
	      "a receive completed out of turn");
	if (wc->status != IBV_WC_SUCCESS) {
		check(wc->status == IBV_WC_WR_FLUSH_ERR && (side->may_fail || side->peer->may_fail),
		      "a receive failed: %s", ibv_wc_status_str(wc->status));
		side->receives_failed = true;
		return;
	}
	check(!side->receives_failed, "a receive succeeded after a flush");
	check(side->messages_received != side->messages_sent, "a message came that was not sent");
	struct message sent = side->messages[side->messages_received++ % COUNT(side->messages)];
	uint32_t header = is_datagram(side) ? GRH : 0;
	check(wc->byte_len == header + sent.length &&
		      wc->opcode == (sent.is_write ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV) &&
		      !(wc->wc_flags & IBV_WC_WITH_IMM) == !sent.has_immediate &&
		      (!sent.has_immediate || ntohl(wc->imm_data) == sent.from),
	      "the message that came is not the next that was sent, on a queue pair of type %d",
	      side->end.shape.type);
	check(sent.is_write || !memcmp(side->buffers->inbox[slot] + header, commons.pool + sent.from,
				       sent.length),
	      "a message of %u bytes has the wrong contents", sent.length);
}

static void retire_success(struct side *side)
{
	uint32_t slot = side->completed++ % DEPTH;
	const struct posted *request = &side->requests[slot];
	const uint8_t *result = side->buffers->results[slot];

	check(!(request->doomed && is_reliable(side)) && !side->sends_failed,
	      "a request succeeded that had to fail");
	commons.requests_done++;
	side->peer->messages_acknowledged += is_reliable(side) && takes_receive(request->opcode);
	if (request->counts) {
		uint64_t count;
		memcpy(&count, result, sizeof(count));
		check(count >= side->next_count, "the shared counter went back");
		side->next_count = count + 1;
		commons.additions_done++;
	} else if (request->is_folded) {
		const uint8_t *model = side->result_models[slot];
		uint32_t half = request->length / 2, i = 0;
		while (i < half && (result[i] == model[half + i] || result[i] == model[i]))
			i++;
		check(i == half, "a folded Read fetched a wrong byte at %u", i);
	} else if (fetches(request->opcode)) {
		check(!memcmp(result, side->result_models[slot], request->length),
		      "opcode %d fetched the wrong %u bytes", request->opcode, request->length);
	}
}

static void retire_failure(struct side *side, enum ibv_wc_status status)
{
	const struct posted *request = &side->requests[side->completed++ % DEPTH];
	bool doomed = request->doomed && is_reliable(side);
	bool expected =
		side->may_fail && (status == IBV_WC_WR_FLUSH_ERR || status == IBV_WC_RETRY_EXC_ERR);
	if (side->sends_failed)
		expected = status == IBV_WC_WR_FLUSH_ERR;
	else if (doomed)
		expected = status == IBV_WC_REM_ACCESS_ERR;
	/* A peer that has refused a later request cannot repeat a response that was lost. */
	else if (side->peer->may_fail && fetches(request->opcode) && lanes_may_lose())
		expected |= status == IBV_WC_RETRY_EXC_ERR;
	check(expected, "request %u ended with \"%s\"", side->completed - 1, ibv_wc_status_str(status));
	side->sends_failed = true;
}

static void take_request(struct side *side, uint32_t slot, enum ibv_wc_status status)
{
	while (side->completed != side->posted && side->completed % DEPTH != slot) {
		check(!side->requests[side->completed % DEPTH].signalled, "a completion is missing");
		retire_success(side);
	}
	check(side->completed != side->posted, "a request completed that was not outstanding");
	if (status != IBV_WC_SUCCESS) {
		retire_failure(side, status);
		return;
	}
	check(side->requests[slot].signalled, "an unsignalled request gave a completion");
	retire_success(side);
}

void take_completion(const struct ibv_wc *wc)
{
	struct side *side = (struct side *)(uintptr_t)(wc->wr_id & ~(uint64_t)ID_BITS);
	check(wc->qp_num == side->end.number, "a completion names the wrong queue pair");
	if (wc->wr_id & RECEIVE_BIT)
		take_receive(side, wc->wr_id % DEPTH, wc);
	else
		take_request(side, wc->wr_id % DEPTH, wc->status);
}

void check_target(struct side *side, bool is_known)
{
	/* The queries show ThreadSanitizer the order between the device's accesses and ours. */
	state_of(&side->end);
	if (is_known)
		check(!memcmp(side->buffers->target, side->target_model, TARGET_SIZE),
		      "the target's memory differs from the model");
	else
		memcpy(side->target_model, side->buffers->target, TARGET_SIZE);
	state_of(&side->end);
}

void begin_life(struct side *side)
{
	side->posted = side->completed = side->receives_posted = side->receives_completed = 0;
	side->messages_sent = side->messages_acknowledged = side->messages_received = 0;
	side->may_fail = side->sends_failed = side->receives_failed = false;
	check_target(side, false);
}
