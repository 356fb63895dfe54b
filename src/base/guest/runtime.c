#include "base/guest/runtime.h"

#include "base/error.h"

#include <link.h>
#include <string.h>

/* The owner of the notes that Go's linker leaves. */
static const char go[] = "Go";

static size_t padded(size_t size, size_t alignment)
{
	return (size + alignment - 1) / alignment * alignment;
}

static bool has_note_of_go(const char *notes, size_t size, size_t alignment)
{
	ElfW(Nhdr) note;

	for (size_t at = 0; at + sizeof note + sizeof go <= size;) {
		memcpy(&note, notes + at, sizeof note);
		at += sizeof note;
		if (note.n_namesz >= sizeof go && !memcmp(notes + at, go, sizeof go))
			return true;
		at = padded(padded(at + note.n_namesz, alignment) + note.n_descsz, alignment);
	}
	return false;
}

static int is_go(struct dl_phdr_info *object, size_t size, void *unused)
{
	(void)size, (void)unused;
	for (int i = 0; i < object->dlpi_phnum; i++) {
		const ElfW(Phdr) *part = &object->dlpi_phdr[i];

		if (part->p_type == PT_NOTE &&
		    has_note_of_go((const char *)(object->dlpi_addr + part->p_vaddr), part->p_memsz,
				   MAX(part->p_align, 4U)))
			return true;
	}
	return false;
}

bool runtime_calls_through_libc(void)
{
	return !dl_iterate_phdr(is_go, NULL) ||
	       !fail(ROI_NOT_SUPPORTED, "Go's runtime makes its system calls without libc");
}
