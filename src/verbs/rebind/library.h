/* The dynamic symbols of a loaded library, and changing where they lead. */
#pragma once

#include <link.h>
#include <stdbool.h>
#include <string.h>

struct library {
	const char *name; /* its soname, or else its file's name */
	ElfW(Addr) base;
	const ElfW(Phdr) * segments;
	size_t segment_count;
	const ElfW(Dyn) * dynamic;
	const char *strings;
	const ElfW(Sym) * symbols;
	const ElfW(Versym) * versions; /* may be NULL */
};

struct symbol {
	const char *name;
	const char *version; /* "" if it has none */
	bool is_defined;     /* by the library that lists it */
	bool is_function;
};

/* Where a symbol should lead, or NULL to leave it. */
typedef void *symbol_chooser(const struct symbol *symbol);

static inline bool starts_with(const char *text, const char *prefix)
{
	return !strncmp(text, prefix, strlen(prefix));
}

static inline const char *file_name(const char *path)
{
	const char *slash = strrchr(path, '/');

	return slash ? slash + 1 : path;
}

/* False if it has no dynamic symbols. */
bool library_read(struct library *library, const struct dl_phdr_info *info);
bool library_holds(const struct library *library, const void *address);

/* Whether it was linked against a symbol version that starts so. */
bool library_needs(const struct library *library, const char *version_prefix);

/* Its definition that would satisfy the reference, or NULL. */
void *library_find(const struct library *library, const struct symbol *wanted);

/* Changes what the library's own references lead to. It must have been relocated. */
void library_rebind(const struct library *library, symbol_chooser *choose);

/* Changes what later look-ups of its functions find. */
void library_redefine(const struct library *library, symbol_chooser *choose);
