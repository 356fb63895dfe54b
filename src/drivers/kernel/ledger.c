#include "drivers/kernel/ledger.h"

#include <stdlib.h>

bool ledger_init(struct ledger *ledger, uint32_t size, struct kernel_qp *qp)
{
	*ledger = (struct ledger){.size = size, .qp = qp};
	ledger->entries = calloc(size + 1, sizeof(*ledger->entries));
	if (!ledger->entries)
		return false;
	for (uint32_t i = 0; i < size; i++)
		ledger->entries[i].ledger = ledger;
	return true;
}

void ledger_free(struct ledger *ledger)
{
	free(ledger->entries);
}

void ledger_clear(struct ledger *ledger)
{
	for (uint32_t i = 0; i < ledger->size; i++)
		ledger->entries[i].taken = false;
	ledger->next = ledger->oldest = 0;
	ledger->pending = 0;
}

static struct ledger_entry *step(const struct ledger *ledger, uint32_t *index)
{
	struct ledger_entry *entry = &ledger->entries[*index];
	*index = *index + 1 == ledger->size ? 0 : *index + 1;
	return entry;
}

struct ledger_entry *ledger_claim(struct ledger *ledger, uint64_t id, roi_opcode opcode)
{
	if (ledger->pending == ledger->size)
		return NULL;
	struct ledger_entry *entry;
	do
		entry = step(ledger, &ledger->next);
	while (atomic_load_explicit(&entry->taken, memory_order_acquire));
	entry->id = id;
	entry->opcode = opcode;
	entry->length = 0;
	atomic_store_explicit(&entry->taken, true, memory_order_release);
	ledger->pending++;
	return entry;
}

static void release(struct ledger_entry *entry)
{
	atomic_store_explicit(&entry->taken, false, memory_order_release);
	entry->ledger->pending--;
}

void ledger_return(struct ledger_entry *entry)
{
	entry->ledger->next = (uint32_t)(entry - entry->ledger->entries);
	release(entry);
}

void ledger_retire(struct ledger_entry *entry)
{
	struct ledger *ledger = entry->ledger;
	if (!ledger->qp) {
		release(entry);
		return;
	}
	for (struct ledger_entry *oldest = NULL; oldest != entry;) {
		oldest = step(ledger, &ledger->oldest);
		release(oldest);
	}
}
