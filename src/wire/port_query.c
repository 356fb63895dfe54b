#include "wire/port_query.h"

#include "wire/bytes.h"

static const uint8_t magic[] = {0x89, 'r', 'o', 'i', 'p', 1};

void port_query_encode(uint8_t bytes[PORT_QUERY_SIZE], const struct port_query *query)
{
	memcpy(bytes, magic, sizeof magic);
	bytes[6] = query->kind;
	bytes[7] = query->space;
	put_be16(bytes + 8, query->port);
	memcpy(bytes + 10, query->token, sizeof query->token);
}

bool port_query_decode(const uint8_t *bytes, size_t length, struct port_query *query)
{
	if (length < PORT_QUERY_SIZE || memcmp(bytes, magic, sizeof magic) != 0)
		return false;
	*query = (struct port_query){.kind = bytes[6], .space = bytes[7], .port = get_be16(bytes + 8)};
	memcpy(query->token, bytes + 10, sizeof query->token);
	return query->kind >= PORT_QUESTION && query->kind <= PORT_OTHER &&
	       (query->kind == PORT_OTHER) == (query->port != 0);
}
