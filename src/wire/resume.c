#include "wire/resume.h"

#include "wire/bytes.h"

enum {
	ADDRESS_SIZE = 16,
	TERMS_FIXED = 2 + RESUME_ID_SIZE + RESUME_PROOF_SIZE,
	LENGTH_MASK = 0xffffff
};

size_t resume_terms_encode(uint8_t *bytes, const struct resume_terms *terms)
{
	size_t addresses = (size_t)terms->address_count * ADDRESS_SIZE;

	put_be16(bytes, terms->port);
	memcpy(bytes + 2, terms->id, RESUME_ID_SIZE);
	memcpy(bytes + 2 + RESUME_ID_SIZE, terms->proof, RESUME_PROOF_SIZE);
	memcpy(bytes + TERMS_FIXED, terms->addresses, addresses);
	return TERMS_FIXED + addresses;
}

bool resume_terms_decode(const uint8_t *bytes, size_t length, struct resume_terms *terms)
{
	if (length < TERMS_FIXED || (length - TERMS_FIXED) % ADDRESS_SIZE || !get_be16(bytes))
		return false;
	length = length < RESUME_MAX_OPTION ? length : RESUME_MAX_OPTION;
	terms->port = get_be16(bytes);
	terms->address_count = (uint8_t)((length - TERMS_FIXED) / ADDRESS_SIZE);
	memcpy(terms->id, bytes + 2, RESUME_ID_SIZE);
	memcpy(terms->proof, bytes + 2 + RESUME_ID_SIZE, RESUME_PROOF_SIZE);
	memcpy(terms->addresses, bytes + TERMS_FIXED, length - TERMS_FIXED);
	return true;
}

void record_encode(uint8_t *bytes, const struct record *record)
{
	put_be32(bytes, (uint32_t)record->type << 24 | record->length);
	put_be32(bytes + 4, record->received);
}

struct record record_decode(const uint8_t *bytes)
{
	return (struct record){bytes[0], get_be32(bytes) & LENGTH_MASK, get_be32(bytes + 4)};
}
