#include "wire/dial.h"

#include "wire/bytes.h"

enum { TENTATIVE = 0x80 };

static const uint8_t magic[] = {0x89, 'r', 'o', 'i', 1};

void dial_encode(uint8_t *bytes, const struct dial_message *message)
{
	memcpy(bytes, magic, sizeof magic);
	bytes[5] = message->kind | (message->is_tentative ? TENTATIVE : 0);
	put_be16(bytes + 6, message->pkey);
	put_be32(bytes + 8, message->target);
	put_be32(bytes + 12, message->source);
	put_be32(bytes + 16, message->word);
}

bool dial_decode(const uint8_t *bytes, size_t length, struct dial_message *message)
{
	if (length < DIAL_SIZE || memcmp(bytes, magic, sizeof magic) != 0)
		return false;
	*message = (struct dial_message){
		.kind = bytes[5] & (TENTATIVE - 1),
		.is_tentative = bytes[5] & TENTATIVE,
		.pkey = get_be16(bytes + 6),
		.target = get_be32(bytes + 8),
		.source = get_be32(bytes + 12),
		.word = get_be32(bytes + 16),
	};
	return true;
}

const char *dial_refusal_text(uint32_t refusal)
{
	switch (refusal) {
	case DIAL_NO_QP:
		return "it has no such queue pair";
	case DIAL_WRONG_TYPE:
		return "that queue pair is of another type";
	case DIAL_WRONG_PEER:
		return "that queue pair names another address or number as its peer";
	case DIAL_WRONG_PSN:
		return "that queue pair's receive PSN is not this one's send PSN";
	case DIAL_IN_ERROR:
		return "that queue pair is in the error state";
	case DIAL_BUSY:
		return "it has too many connections";
	case DIAL_WRONG_PARTITION:
		return "the two ends are in different partitions, or are both limited members";
	case DIAL_NOT_READY:
		return "that queue pair has not reached RTR";
	default:
		return "it gave an unknown reason";
	}
}
