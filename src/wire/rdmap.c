#include "wire/rdmap.h"

#include "wire/bytes.h"

enum { ATOMIC_OPERATION_MASK = 0x0f };

void read_request_encode(uint8_t *bytes, const struct read_request *request)
{
	put_be32(bytes, request->sink_stag);
	put_be64(bytes + 4, request->sink_offset);
	put_be32(bytes + 12, request->length);
	put_be32(bytes + 16, request->source_stag);
	put_be64(bytes + 20, request->source_offset);
}

void read_request_decode(const uint8_t *bytes, struct read_request *request)
{
	request->sink_stag = get_be32(bytes);
	request->sink_offset = get_be64(bytes + 4);
	request->length = get_be32(bytes + 12);
	request->source_stag = get_be32(bytes + 16);
	request->source_offset = get_be64(bytes + 20);
}

void atomic_request_encode(uint8_t *bytes, const struct atomic_request *request)
{
	put_be32(bytes, request->operation & ATOMIC_OPERATION_MASK);
	put_be32(bytes + 4, request->id);
	put_be32(bytes + 8, request->stag);
	put_be64(bytes + 12, request->offset);
	put_be64(bytes + 20, request->operand);
	put_be64(bytes + 28, request->operand_mask);
	put_be64(bytes + 36, request->compare);
	put_be64(bytes + 44, request->compare_mask);
}

void atomic_request_decode(const uint8_t *bytes, struct atomic_request *request)
{
	request->operation = get_be32(bytes) & ATOMIC_OPERATION_MASK;
	request->id = get_be32(bytes + 4);
	request->stag = get_be32(bytes + 8);
	request->offset = get_be64(bytes + 12);
	request->operand = get_be64(bytes + 20);
	request->operand_mask = get_be64(bytes + 28);
	request->compare = get_be64(bytes + 36);
	request->compare_mask = get_be64(bytes + 44);
}

void atomic_response_encode(uint8_t *bytes, const struct atomic_response *response)
{
	put_be32(bytes, response->id);
	put_be64(bytes + 4, response->original);
}

void atomic_response_decode(const uint8_t *bytes, struct atomic_response *response)
{
	response->id = get_be32(bytes);
	response->original = get_be64(bytes + 4);
}

uint64_t atomic_result(const struct atomic_request *request, uint64_t original)
{
	uint64_t operand = request->operand, mask = request->operand_mask;

	/* Each mask bit tops a field. Adding without those bits keeps carries inside the fields. */
	if (request->operation == ATOMIC_FETCH_ADD)
		return ((original & ~mask) + (operand & ~mask)) ^ ((original ^ operand) & mask);
	if (request->operation == ATOMIC_WRITE)
		return operand;
	if ((original ^ request->compare) & request->compare_mask)
		return original;
	return (original & ~mask) | (operand & mask);
}
