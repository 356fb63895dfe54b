/* Reaching memory that an ordinary access would fault on. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Opens the way for the next call now: after setuid() or chroot(), or with no descriptor to spare, it
 * would be too late. A child of fork() calls it again. */
void reach_start(void);

/* Copies as a debugger does, past the pages' protection. */
bool reach_by_force(void *memory, void *bytes, size_t length, bool to_memory);

/* Where the kernel has no better way, as under gVisor. It cannot get past a page's protection. */
bool reach_through_file(void *memory, void *bytes, size_t length, bool to_memory);

/* Whether madvise() faults pages in, as it has since Linux 5.14. */
bool reach_can_populate(void);

/* Replaces an aligned word by a real atomic instruction, and says what it was. False, with no signal to
 * the program, if that faults. It takes eight system calls. The caller serialises calls. */
typedef uint64_t word_update(const void *context, uint64_t word);
bool reach_word(uint64_t *word, word_update *update, const void *context, uint64_t *original);
