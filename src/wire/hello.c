#include "wire/hello.h"

#include "wire/bytes.h"

enum { MAGIC = 0x726f6921 /* "roi!" */, FIXED_SIZE = 12, OPTION_HEADER = 4, END_SIZE = 6 };
enum { MAX_QP_NUMBER = 0xffffff, MAX_RETRY_COUNT = 7 };
enum option_type {
	OPTION_RNR_RETRY = 1,
	OPTION_SHM = 2,
	OPTION_REFUSAL = 3,
	OPTION_PATHS = 4,
	OPTION_PKEY = 5,
	OPTION_END = 6,
	OPTION_CHUNK_SIZE = 7,
	OPTION_LANE = 8,
	OPTION_IRD = 9,
	OPTION_ORD = 10,
	OPTION_PORT = 11,
	OPTION_PRIVATE_DATA = 12,
};

static size_t put_option(uint8_t *bytes, enum option_type type, struct hello_value value)
{
	if (!value.bytes)
		return 0;
	put_be16(bytes, (uint16_t)type);
	put_be16(bytes + 2, (uint16_t)value.length);
	memcpy(bytes + OPTION_HEADER, value.bytes, value.length);
	return OPTION_HEADER + value.length;
}

static size_t put_end(uint8_t *bytes, const struct hello_end *end)
{
	uint8_t value[END_SIZE] = {[4] = end->retry_count, end->traffic_class};

	put_be32(value, end->qp_number);
	value[0] = end->hints;
	return end->is_given ? put_option(bytes, OPTION_END, (struct hello_value){value, END_SIZE}) : 0;
}

static bool take_end(struct hello_end *end, struct hello_value value)
{
	if (value.length < END_SIZE)
		return false;
	*end = (struct hello_end){true, value.bytes[4], value.bytes[5],
				  get_be32(value.bytes) & MAX_QP_NUMBER, value.bytes[0]};
	return end->retry_count <= MAX_RETRY_COUNT;
}

static size_t put_number(uint8_t *bytes, enum option_type type, uint16_t number)
{
	uint8_t value[sizeof number];

	put_be16(value, number);
	return number ? put_option(bytes, type, (struct hello_value){value, sizeof value}) : 0;
}

static bool take_number(uint16_t *number, struct hello_value value)
{
	if (value.length < sizeof *number)
		return false;
	*number = get_be16(value.bytes);
	return true;
}

size_t hello_encode(uint8_t *bytes, const struct hello *hello)
{
	size_t size = FIXED_SIZE;

	put_be32(bytes, MAGIC);
	put_be16(bytes + 4, hello->version);
	put_be16(bytes + 6, 0);
	put_be32(bytes + 8, hello->features);
	size += put_option(bytes + size, OPTION_RNR_RETRY, (struct hello_value){&hello->rnr_retry, 1});
	size += put_option(bytes + size, OPTION_SHM, hello->shm);
	size += put_option(bytes + size, OPTION_REFUSAL, hello->refusal);
	size += put_option(bytes + size, OPTION_PATHS, hello->paths);
	size += put_option(bytes + size, OPTION_LANE, hello->lane);
	size += put_option(bytes + size, OPTION_PRIVATE_DATA, hello->private_data);
	size += put_number(bytes + size, OPTION_IRD, hello->ird);
	size += put_number(bytes + size, OPTION_ORD, hello->ord);
	size += put_number(bytes + size, OPTION_PORT, hello->port);
	size += put_number(bytes + size, OPTION_PKEY, hello->pkey);
	size += put_number(bytes + size, OPTION_CHUNK_SIZE, hello->chunk_size);
	return size + put_end(bytes + size, &hello->end);
}

static bool take_option(struct hello *hello, uint16_t type, struct hello_value value)
{
	switch (type) {
	case OPTION_RNR_RETRY:
		if (value.length < 1 || value.bytes[0] > HELLO_RNR_FOREVER)
			return false;
		hello->rnr_retry = value.bytes[0];
		return true;
	case OPTION_SHM:
		hello->shm = value;
		return true;
	case OPTION_REFUSAL:
		hello->refusal = value;
		return true;
	case OPTION_PATHS:
		hello->paths = value;
		return true;
	case OPTION_LANE:
		hello->lane = value;
		return true;
	case OPTION_PRIVATE_DATA:
		hello->private_data = value;
		return true;
	case OPTION_IRD:
		return take_number(&hello->ird, value);
	case OPTION_ORD:
		return take_number(&hello->ord, value);
	case OPTION_PORT:
		return take_number(&hello->port, value);
	case OPTION_PKEY:
		return take_number(&hello->pkey, value);
	case OPTION_CHUNK_SIZE:
		return take_number(&hello->chunk_size, value);
	case OPTION_END:
		return take_end(&hello->end, value);
	default:
		return true;
	}
}

bool hello_decode(const uint8_t *bytes, size_t length, struct hello *hello)
{
	*hello = (struct hello){.rnr_retry = HELLO_RNR_FOREVER};
	if (length < FIXED_SIZE || length > HELLO_MAX_SIZE || get_be32(bytes) != MAGIC)
		return false;
	hello->version = get_be16(bytes + 4);
	hello->features = get_be32(bytes + 8);
	for (size_t at = FIXED_SIZE; at < length;) {
		if (length - at < OPTION_HEADER)
			return false;

		struct hello_value value = {bytes + at + OPTION_HEADER, get_be16(bytes + at + 2)};

		if (value.length > length - at - OPTION_HEADER ||
		    !take_option(hello, get_be16(bytes + at), value))
			return false;
		at += OPTION_HEADER + value.length;
	}
	return hello->version != 0;
}
