/* Writing and reading one netlink message. The writer provides a zeroed buffer with room enough. */
#pragma once

#include <linux/rtnetlink.h>
#include <stdint.h>
#include <string.h>

/* Returns the header of the message's family. */
static inline void *message_start(struct nlmsghdr *message, uint16_t type, uint16_t flags,
				  size_t header_size)
{
	message->nlmsg_len = (uint32_t)NLMSG_SPACE(header_size);
	message->nlmsg_type = type;
	message->nlmsg_flags = flags;
	return NLMSG_DATA(message);
}

static inline struct rtattr *message_add(struct nlmsghdr *message, uint16_t type, const void *value,
					 size_t length)
{
	struct rtattr *attribute = (void *)((char *)message + message->nlmsg_len);

	*attribute = (struct rtattr){(uint16_t)RTA_LENGTH(length), type};
	memcpy(RTA_DATA(attribute), value, length);
	message->nlmsg_len += (uint32_t)RTA_SPACE(length);
	return attribute;
}

static inline void message_add_u8(struct nlmsghdr *message, uint16_t type, uint8_t value)
{
	message_add(message, type, &value, sizeof value);
}

static inline void message_add_u32(struct nlmsghdr *message, uint16_t type, uint32_t value)
{
	message_add(message, type, &value, sizeof value);
}

static inline void message_add_u64(struct nlmsghdr *message, uint16_t type, uint64_t value)
{
	message_add(message, type, &value, sizeof value);
}

static inline void message_add_text(struct nlmsghdr *message, uint16_t type, const char *text)
{
	message_add(message, type, text, strlen(text) + 1);
}

static inline struct rtattr *message_nest(struct nlmsghdr *message, uint16_t type)
{
	return message_add(message, type | NLA_F_NESTED, "", 0);
}

/* Has an attribute hold all that has been added since. */
static inline void message_end_nest(struct nlmsghdr *message, struct rtattr *nest)
{
	nest->rta_len = (uint16_t)((char *)message + message->nlmsg_len - (char *)nest);
}

static inline const struct rtattr *find_attribute(const void *payload, size_t length, uint16_t type)
{
	long left = (long)length;

	for (const struct rtattr *attribute = payload; RTA_OK(attribute, left);
	     attribute = RTA_NEXT(attribute, left))
		if ((attribute->rta_type & NLA_TYPE_MASK) == type)
			return attribute;
	return NULL;
}

static inline const struct rtattr *attribute_of(const struct nlmsghdr *message, size_t header_size,
						uint16_t type)
{
	size_t first = NLMSG_SPACE(header_size);

	return find_attribute((const char *)message + first, message->nlmsg_len - first, type);
}

static inline size_t length_of(const struct rtattr *attribute)
{
	return attribute->rta_len - RTA_LENGTH(0);
}
