#include "framework/fabric/notice.h"

#include "framework/core/sized.h"
#include "framework/fabric/node.h"

#include <assert.h>

enum {
	MANAGERS_TOPICS =
		FABRIC_NODE_CAME | FABRIC_NODE_WENT | FABRIC_GROUP_CREATED | FABRIC_GROUP_DELETED,
	ALL_TOPICS = MANAGERS_TOPICS | ROI_NOTICE_MANAGER_LOST | ROI_NOTICE_MANAGER_BACK,
};

static_assert(MANAGERS_TOPICS == ROI_NOTICE_MANAGER_LOST - 1, "topics keep their values on the wire");

static void push(struct notices *notices, const struct fabric_notice *notice)
{
	if (notices->count == WAITING_NOTICES) {
		notices->first++;
		notices->count--;
		notices->missed += notices->missed < UINT32_MAX;
	}
	notices->ring[(notices->first + notices->count++) % WAITING_NOTICES] = *notice;
}

static bool pop(struct notices *notices, roi_notice *notice)
{
	if (!notices->count)
		return false;

	const struct fabric_notice *oldest = &notices->ring[notices->first++ % WAITING_NOTICES];
	*notice = ROI_STRUCT(roi_notice, .topic = oldest->topic, .missed = notices->missed,
			     .node = oldest->node, .gid = oldest->gid);
	notices->count--;
	notices->missed = 0;
	return true;
}

void notices_spread(const struct fabric_notice *notice)
{
	LIST_EACH(link, node_members()) {
		struct member *member = CONTAINER_OF(link, struct member, entered);

		if (member->notices.topics & notice->topic) {
			push(&member->notices, notice);
			event_raise(&member->device->events, ROI_NOTICE_EVENT, ROI_OK);
		}
	}
	manager_wake();
}

void notices_take(const struct fabric_notice *notice)
{
	if ((notice->topic & MANAGERS_TOPICS) && !(notice->topic & (notice->topic - 1)))
		notices_spread(notice);
}

static struct fabric_message subscription(void)
{
	struct fabric_message request = {.kind = FABRIC_SUBSCRIBE};

	LIST_EACH(link, node_members())
		request.topics |= CONTAINER_OF(link, struct member, entered)->notices.topics;
	request.topics &= MANAGERS_TOPICS;
	return request;
}

void notices_resubscribe(void)
{
	manager_tell(subscription());
}

roi_status roi_notice_subscribe(roi_device *device, uint32_t topics, int timeout_ms)
{
	uint64_t deadline;

	TRY(node_begin(device, timeout_ms, &deadline));
	TRY(check_flags(topics, ALL_TOPICS, "topics"));
	manager_lock();
	device->member->notices.topics = topics;
	struct fabric_message request = subscription();
	roi_status status = manager_ask(&request, deadline, &(struct answer){0});
	manager_unlock();
	return status;
}

roi_status roi_notice_get(roi_device *device, int timeout_ms, roi_notice *notice)
{
	uint64_t deadline;
	roi_notice next;

	TRY(node_begin(device, timeout_ms, &deadline));
	TRY(SIZED_CHECK(notice));
	manager_lock();
	while (!device->member->notices.count && manager_await(deadline))
		;
	bool taken = pop(&device->member->notices, &next);
	manager_unlock();
	return taken ? SIZED_WRITE(notice, &next) : fail(ROI_TIMEOUT, "no notice came in time");
}
