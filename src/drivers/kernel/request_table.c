#include "drivers/kernel/request_table.h"

#include <stdlib.h>

bool request_table_init(struct request_table *table, uint32_t size, struct kernel_qp *qp)
{
	*table = (struct request_table){.size = size, .qp = qp};
	table->entries = calloc(size + 1, sizeof(*table->entries));
	if (!table->entries)
		return false;
	for (uint32_t i = 0; i < size; i++)
		table->entries[i].table = table;
	return true;
}

void request_table_free(struct request_table *table)
{
	free(table->entries);
}

void request_table_clear(struct request_table *table)
{
	for (uint32_t i = 0; i < table->size; i++)
		table->entries[i].taken = false;
	table->next = table->oldest = 0;
	table->pending = 0;
}

static struct request_entry *step(const struct request_table *table, uint32_t *index)
{
	struct request_entry *entry = &table->entries[*index];
	*index = *index + 1 == table->size ? 0 : *index + 1;
	return entry;
}

struct request_entry *request_table_claim(struct request_table *table, uint64_t id, roi_opcode opcode)
{
	if (table->pending == table->size)
		return NULL;
	struct request_entry *entry;
	do
		entry = step(table, &table->next);
	while (atomic_load_explicit(&entry->taken, memory_order_acquire));
	entry->id = id;
	entry->opcode = opcode;
	entry->length = 0;
	atomic_store_explicit(&entry->taken, true, memory_order_release);
	table->pending++;
	return entry;
}

static void release(struct request_entry *entry)
{
	atomic_store_explicit(&entry->taken, false, memory_order_release);
	entry->table->pending--;
}

void request_table_return(struct request_entry *entry)
{
	entry->table->next = (uint32_t)(entry - entry->table->entries);
	release(entry);
}

void request_table_retire(struct request_entry *entry)
{
	struct request_table *table = entry->table;
	if (!table->qp) {
		release(entry);
		return;
	}
	for (struct request_entry *oldest = NULL; oldest != entry;) {
		oldest = step(table, &table->oldest);
		release(oldest);
	}
}
