/* Verbs that the stock library has and roi has never heard of. The stock ones would take our objects
 * for their own. */
#pragma once

/* A function that fails with EOPNOTSUPP, in the way that a verb of this name would. NULL if the stock
 * one is safe to call. */
void *newer_verb(const char *name);
