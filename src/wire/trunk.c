#include "wire/trunk.h"

#include "wire/bytes.h"

enum { PORT_SIZE = 2, ADDRESS_SIZE = 16 };

enum {
	PORT_AT = 4,
	LANE_AT = 8,
	EPOCH_AT = 12,
	RECEIVED_AT = 16,
	TOKEN_AT = 24,
	DOOR_AT = 32,
	NAME_AT = 40,
	PROOF_AT = 48,
};

size_t paths_encode(uint8_t *bytes, const struct paths *paths)
{
	size_t addresses = (size_t)paths->address_count * ADDRESS_SIZE;

	put_be16(bytes, paths->port);
	memcpy(bytes + PORT_SIZE, paths->addresses, addresses);
	return PORT_SIZE + addresses;
}

bool paths_decode(const uint8_t *bytes, size_t length, struct paths *paths)
{
	if (length % ADDRESS_SIZE != PORT_SIZE || !get_be16(bytes))
		return false;
	length = (length < PATHS_MAX_SIZE ? length : PATHS_MAX_SIZE) - PORT_SIZE;
	paths->port = get_be16(bytes);
	paths->address_count = (uint8_t)(length / ADDRESS_SIZE);
	memcpy(paths->addresses, bytes + PORT_SIZE, length);
	return true;
}

void lane_terms_encode(uint8_t *bytes, const struct lane_terms *terms)
{
	memset(bytes, 0, LANE_TERMS_SIZE);
	bytes[0] = terms->word;
	bytes[1] = terms->flags;
	bytes[2] = terms->traffic_class;
	put_be16(bytes + PORT_AT, terms->port);
	put_be32(bytes + LANE_AT, terms->lane);
	put_be32(bytes + EPOCH_AT, terms->epoch);
	put_be32(bytes + RECEIVED_AT, terms->received);
	put_be64(bytes + TOKEN_AT, terms->token);
	put_be64(bytes + DOOR_AT, terms->door);
	put_be64(bytes + NAME_AT, terms->name);
	memcpy(bytes + PROOF_AT, terms->proof, PROOF_SIZE);
}

bool lane_terms_decode(const uint8_t *bytes, size_t length, struct lane_terms *terms)
{
	if (length < LANE_TERMS_SIZE || !bytes[0])
		return false;
	*terms = (struct lane_terms){
		.word = bytes[0],
		.flags = bytes[1] & (LANE_FAILOVER | LANE_PRIVATE),
		.traffic_class = bytes[2],
		.port = get_be16(bytes + PORT_AT),
		.lane = get_be32(bytes + LANE_AT),
		.epoch = get_be32(bytes + EPOCH_AT),
		.received = get_be32(bytes + RECEIVED_AT),
		.token = get_be64(bytes + TOKEN_AT),
		.door = get_be64(bytes + DOOR_AT),
		.name = get_be64(bytes + NAME_AT),
	};
	memcpy(terms->proof, bytes + PROOF_AT, PROOF_SIZE);
	return true;
}
