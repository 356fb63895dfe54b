#include "drivers/soft/grant.h"

#include "drivers/soft/qp.h"

static void withdraw(struct grant *grant)
{
	struct link *link = grant->qp->mover.link;
	struct key *key = grant->key;

	link->ops->revoke(link, grant->stag);
	grant->key = NULL;
	lock_take(&key->grants_lock);
	list_remove(&grant->node);
	lock_release(&key->grants_lock);
}

void grants_offer(struct qp *qp, struct key *key)
{
	struct link *link = qp->mover.link;
	struct grants *grants = &qp->grants;
	uint32_t rights = key->access & qp->params.access;

	if (key->kind != KEY_REGION || key->guarded || qp->attr.type != ROI_QP_RC)
		return;
	for (size_t i = 0; i < GRANTS_PER_QP; i++)
		if (grants->entries[i].key == key)
			return;

	struct grant *grant = &grants->entries[grants->next++ % GRANTS_PER_QP];

	if (grant->key)
		withdraw(grant);
	*grant = (struct grant){.qp = qp, .key = key, .stag = key->name};
	lock_take(&key->grants_lock);
	list_append(&key->grants, &grant->node);
	lock_release(&key->grants_lock);
	link->ops->grant(link, &(struct link_grant){
				       .stag = grant->stag,
				       .readable = rights & ROI_ACCESS_REMOTE_READ,
				       .writable = rights & ROI_ACCESS_REMOTE_WRITE,
				       .offset = key->iova,
				       .length = key->length,
				       .memory = key->memory,
			       });
}

void grants_revoke_all(struct qp *qp)
{
	for (size_t i = 0; i < GRANTS_PER_QP; i++)
		if (qp->grants.entries[i].key)
			withdraw(&qp->grants.entries[i]);
}

static struct qp *hold_first_holder(struct key *key)
{
	lock_take(&key->grants_lock);

	struct grant *grant = LIST_FIRST_OF(&key->grants, struct grant, node);
	struct qp *qp = grant ? grant->qp : NULL;

	if (qp)
		actor_hold(&qp->mover.actor);
	lock_release(&key->grants_lock);
	return qp;
}

void grants_revoke_key(struct key *key)
{
	for (struct qp *qp; (qp = hold_first_holder(key));) {
		lock_take(&qp->mover.lock);
		for (size_t i = 0; i < GRANTS_PER_QP; i++)
			if (qp->grants.entries[i].key == key)
				withdraw(&qp->grants.entries[i]);
		lock_release(&qp->mover.lock);
		actor_drop(&qp->mover.actor);
	}
}
