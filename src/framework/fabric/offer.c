#include "framework/fabric/offer.h"

#include "base/log.h"
#include "framework/objects/handles.h"

#include <stdlib.h>
#include <string.h>

struct offer {
	struct list kept;
	const struct member *member;
	uint64_t serial;
	struct list attachments; /* if there are any, they made this join, and the client did not */
	struct fabric_message request;
};

struct attachment {
	struct list attached;
	const roi_qp *qp;
};

static struct list offers; /* oldest first */
static uint64_t last_serial;

void offers_init(void)
{
	list_init(&offers);
}

static bool same_key(const struct fabric_message *a, const struct fabric_message *b)
{
	if (a->kind != b->kind)
		return false;
	if (a->kind == FABRIC_OFFER_SERVICE)
		return a->service.id == b->service.id && !strcmp(a->service.name, b->service.name);
	if (a->kind == FABRIC_JOIN)
		return !memcmp(&a->group.mgid, &b->group.mgid, sizeof(roi_gid));
	return a->controller.guid == b->controller.guid;
}

/* Anyone's. The manager has only this one. */
static struct offer *find_latest(const struct fabric_message *key)
{
	for (struct list *link = offers.prev; link != &offers; link = link->prev)
		if (same_key(&CONTAINER_OF(link, struct offer, kept)->request, key))
			return CONTAINER_OF(link, struct offer, kept);
	return NULL;
}

static struct offer *find_own(const struct member *member, const struct fabric_message *key,
			      bool by_attachment)
{
	LIST_EACH(link, &offers) {
		struct offer *offer = CONTAINER_OF(link, struct offer, kept);

		if (offer->member == member && list_is_empty(&offer->attachments) != by_attachment &&
		    same_key(&offer->request, key))
			return offer;
	}
	return NULL;
}

/* The manager checks this too, but offers are kept while it is away. */
static roi_status check_room(const struct fabric_message *request)
{
	uint32_t count = 0, limit = request->kind == FABRIC_OFFER_SERVICE ? FABRIC_MAX_SERVICES
				    : request->kind == FABRIC_JOIN	  ? FABRIC_MAX_JOINS
									  : FABRIC_MAX_CONTROLLERS;

	if (find_latest(request))
		return ROI_OK;
	LIST_EACH(link, &offers) {
		const struct offer *offer = CONTAINER_OF(link, struct offer, kept);

		count += offer->request.kind == request->kind && find_latest(&offer->request) == offer;
	}
	return count < limit
		       ? ROI_OK
		       : fail(ROI_LIMIT, "this process has %u of those, which is the limit", limit);
}

static roi_status add(const struct member *member, const struct fabric_message *request,
		      struct offer **added)
{
	TRY(check_room(request));

	struct offer *offer = *added = calloc(1, sizeof(*offer));
	if (!offer)
		return fail(ROI_NO_RESOURCES, "out of memory for a registration");
	offer->member = member;
	offer->request = *request;
	list_init(&offer->attachments);
	list_append(&offers, &offer->kept);
	return ROI_OK;
}

static void drop(struct offer *offer)
{
	LIST_EACH(link, &offer->attachments)
		free(CONTAINER_OF(link, struct attachment, attached));
	list_remove(&offer->kept);
	free(offer);
}

/* What the manager must hear once an offer has gone. Another with its key may take its place. */
static struct fabric_message withdrawal(struct fabric_message key)
{
	const struct offer *other = find_latest(&key);

	if (other)
		return key.kind == FABRIC_JOIN ? (struct fabric_message){.kind = FABRIC_HEARTBEAT}
					       : other->request;
	key.kind = key.kind == FABRIC_OFFER_SERVICE ? FABRIC_WITHDRAW_SERVICE
		   : key.kind == FABRIC_JOIN	    ? FABRIC_LEAVE
						    : FABRIC_WITHDRAW_CONTROLLER;
	return key;
}

static void drop_and_tell(struct offer *offer)
{
	struct fabric_message key = offer->request;

	drop(offer);
	manager_tell(withdrawal(key));
}

static roi_status make_locked(const struct member *member, struct fabric_message *request,
			      uint64_t deadline)
{
	struct offer *offer = find_own(member, request, false);
	struct fabric_message before = offer ? offer->request : (struct fabric_message){0};
	struct answer answer = {.most = 1};
	uint64_t serial = ++last_serial;

	if (!offer)
		TRY(add(member, request, &offer));
	offer->serial = serial;
	offer->request = *request;
	list_remove(&offer->kept);
	list_append(&offers, &offer->kept);

	roi_status status = manager_ask(request, deadline, &answer);
	if (answer.count)
		request->group = answer.records->group;
	free(answer.records);

	/* Another thread may have replaced or withdrawn it meanwhile. */
	offer = find_own(member, request, false);
	if (!offer || offer->serial != serial || status == ROI_IBMF_TIMEOUT)
		return status;
	if (status && !before.kind)
		drop(offer);
	else
		offer->request = status ? before : *request;
	return status;
}

roi_status offer_make(roi_device *device, struct fabric_message *request, uint64_t deadline)
{
	manager_lock();
	roi_status status = make_locked(device->member, request, deadline);
	manager_unlock();
	return status;
}

roi_status offer_withdraw(roi_device *device, const struct fabric_message *key, uint64_t deadline)
{
	manager_lock();
	struct offer *own = find_own(device->member, key, false);
	if (own)
		drop(own);

	struct fabric_message request = withdrawal(*key);
	roi_status status = manager_ask(&request, deadline, &(struct answer){0});
	manager_unlock();
	return status;
}

static struct attachment *find_attachment(struct offer *offer, const roi_qp *qp)
{
	LIST_EACH(link, &offer->attachments)
		if (CONTAINER_OF(link, struct attachment, attached)->qp == qp)
			return CONTAINER_OF(link, struct attachment, attached);
	return NULL;
}

static roi_status attach_locked(const roi_qp *qp, const struct fabric_message *join)
{
	const struct member *member = qp->object.device->member;
	struct offer *offer = find_own(member, join, true);

	if (offer && find_attachment(offer, qp))
		return ROI_OK;

	struct attachment *attachment = calloc(1, sizeof(*attachment));
	if (!attachment)
		return fail(ROI_NO_RESOURCES, "out of memory");

	bool is_first = !offer;
	roi_status status = is_first ? add(member, join, &offer) : ROI_OK;
	if (status) {
		free(attachment);
		return status;
	}
	attachment->qp = qp;
	list_append(&offer->attachments, &attachment->attached);
	if (is_first)
		manager_tell(*join);
	return ROI_OK;
}

void offer_attach(roi_qp *qp, const roi_gid *group)
{
	struct fabric_message join = {.kind = FABRIC_JOIN, .group.mgid = *group};
	roi_qp_params params = {.size = sizeof(params)};
	roi_device *device = qp->object.device;

	if (!device->member)
		return;
	roi_qp_query(qp, NULL, &params);
	roi_pkey_query(device, params.pkey_index, &join.group.pkey);
	join.group.qkey = params.qkey;
	manager_lock();
	if (attach_locked(qp, &join))
		log_warn("the fabric manager will not hear of a multicast group: %s", error_message());
	manager_unlock();
}

void offer_detach(roi_qp *qp, const roi_gid *group)
{
	struct fabric_message join = {.kind = FABRIC_JOIN, .group.mgid = *group};
	const struct member *member = qp->object.device->member;

	if (!member)
		return;
	manager_lock();
	struct offer *offer = find_own(member, &join, true);
	struct attachment *attachment = offer ? find_attachment(offer, qp) : NULL;
	if (attachment) {
		list_remove(&attachment->attached);
		free(attachment);
		if (list_is_empty(&offer->attachments))
			drop_and_tell(offer);
	}
	manager_unlock();
}

void offers_send(uint8_t flags)
{
	LIST_EACH(link, &offers) {
		struct fabric_message request = CONTAINER_OF(link, struct offer, kept)->request;

		request.flags = flags;
		manager_tell(request);
	}
}

void offers_withdraw_all(const struct member *member)
{
	LIST_EACH(link, &offers)
		if (CONTAINER_OF(link, struct offer, kept)->member == member)
			drop_and_tell(CONTAINER_OF(link, struct offer, kept));
}
