#include "verbs/rebind/library.h"

#include "base/util.h"

#include <sys/auxv.h>
#include <sys/mman.h>

#if defined(__x86_64__)
enum { CALL_SLOT = R_X86_64_JUMP_SLOT, ADDRESS_SLOT = R_X86_64_GLOB_DAT, POINTER = R_X86_64_64 };
#elif defined(__aarch64__)
enum { CALL_SLOT = R_AARCH64_JUMP_SLOT, ADDRESS_SLOT = R_AARCH64_GLOB_DAT, POINTER = R_AARCH64_ABS64 };
#else
#error "name this processor's relocations"
#endif

enum { VERSION_INDEX = 0x7fff };

static ElfW(Xword) number_of(const struct library *library, ElfW(Sxword) tag)
{
	for (const ElfW(Dyn) *entry = library->dynamic; entry->d_tag != DT_NULL; entry++)
		if (entry->d_tag == tag)
			return entry->d_un.d_val;
	return 0;
}

/* The loader relocates some entries of the dynamic section, and leaves others as offsets. */
static const void *table_of(const struct library *library, ElfW(Sxword) tag)
{
	ElfW(Addr) value = number_of(library, tag);

	if (!value || library_holds(library, (const void *)value))
		return (const void *)value;
	return (const void *)(library->base + value);
}

static const ElfW(Phdr) * segment_at(const struct library *library, ElfW(Word) type, ElfW(Addr) address)
{
	for (size_t i = 0; i < library->segment_count; i++) {
		const ElfW(Phdr) *segment = &library->segments[i];

		if (segment->p_type == type &&
		    address - library->base - segment->p_vaddr < segment->p_memsz)
			return segment;
	}
	return NULL;
}

bool library_holds(const struct library *library, const void *address)
{
	return segment_at(library, PT_LOAD, (ElfW(Addr))address);
}

bool library_read(struct library *library, const struct dl_phdr_info *info)
{
	*library = (struct library){.base = info->dlpi_addr,
				    .segments = info->dlpi_phdr,
				    .segment_count = info->dlpi_phnum};
	for (size_t i = 0; i < library->segment_count; i++)
		if (library->segments[i].p_type == PT_DYNAMIC)
			library->dynamic = (const void *)(library->base + library->segments[i].p_vaddr);
	if (!library->dynamic)
		return false;
	library->strings = table_of(library, DT_STRTAB);
	library->symbols = table_of(library, DT_SYMTAB);
	library->versions = table_of(library, DT_VERSYM);
	if (!library->strings || !library->symbols)
		return false;

	ElfW(Xword) soname = number_of(library, DT_SONAME);

	library->name = soname ? library->strings + soname : file_name(info->dlpi_name);
	return true;
}

/* The version tables are chains of relative offsets, which end in 0. */
static const void *follow(const void *entry, ElfW(Word) offset)
{
	return offset ? (const char *)entry + offset : NULL;
}

#define EACH_NEEDED_VERSION(version, library)                                               \
	for (const ElfW(Verneed) *file = table_of(library, DT_VERNEED); file;               \
	     file = follow(file, file->vn_next))                                            \
		for (const ElfW(Vernaux) * (version) = follow(file, file->vn_aux); version; \
		     (version) = follow(version, (version)->vna_next))

bool library_needs(const struct library *library, const char *version_prefix)
{
	EACH_NEEDED_VERSION(version, library)
		if (starts_with(library->strings + version->vna_name, version_prefix))
			return true;
	return false;
}

static const char *version_of(const struct library *library, size_t symbol)
{
	unsigned index = library->versions ? library->versions[symbol] & VERSION_INDEX : 0;

	if (index <= VER_NDX_GLOBAL)
		return "";
	EACH_NEEDED_VERSION(version, library)
		if ((version->vna_other & VERSION_INDEX) == index)
			return library->strings + version->vna_name;
	for (const ElfW(Verdef) *version = table_of(library, DT_VERDEF); version;
	     version = follow(version, version->vd_next)) {
		const ElfW(Verdaux) *names = follow(version, version->vd_aux);

		if (version->vd_ndx == index && names)
			return library->strings + names->vda_name;
	}
	return "";
}

static struct symbol describe(const struct library *library, size_t index)
{
	const ElfW(Sym) *entry = &library->symbols[index];

	return (struct symbol){.name = library->strings + entry->st_name,
			       .version = version_of(library, index),
			       .is_defined = entry->st_shndx != SHN_UNDEF,
			       .is_function = ELF64_ST_TYPE(entry->st_info) == STT_FUNC};
}

/* Only the hash tables tell. In GNU's, the last symbol ends the chain that starts highest. */
static size_t count_symbols(const struct library *library)
{
	const uint32_t *old = table_of(library, DT_HASH);
	const struct {
		uint32_t bucket_count, first_symbol, filter_size, shift;
		ElfW(Addr) filter[];
	} *table = table_of(library, DT_GNU_HASH);

	if (!table)
		return old ? old[1] : 0;

	const uint32_t *buckets = (const void *)(table->filter + table->filter_size);
	const uint32_t *chains = buckets + table->bucket_count;
	uint32_t last = 0;

	for (uint32_t i = 0; i < table->bucket_count; i++)
		last = MAX(last, buckets[i]);
	if (!last)
		return table->first_symbol;
	while (!(chains[last - table->first_symbol] & 1))
		last++;
	return last + 1;
}

void *library_find(const struct library *library, const struct symbol *wanted)
{
	for (size_t i = 1, count = count_symbols(library); i < count; i++) {
		const ElfW(Sym) *entry = &library->symbols[i];

		if (entry->st_shndx == SHN_UNDEF ||
		    strcmp(library->strings + entry->st_name, wanted->name) != 0)
			continue;

		const char *version = version_of(library, i);

		if (!*version || !*wanted->version || !strcmp(version, wanted->version))
			return (void *)(library->base + entry->st_value);
	}
	return NULL;
}

static int protection_of(const struct library *library, ElfW(Addr) word, ElfW(Addr) page_size)
{
	const ElfW(Phdr) *segment = segment_at(library, PT_LOAD, word);

	/* The loader seals the pages whose last byte is in this segment. */
	if (!segment || segment_at(library, PT_GNU_RELRO, word | (page_size - 1)))
		return PROT_READ;
	return PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) |
	       (segment->p_flags & PF_X ? PROT_EXEC : 0);
}

static void overwrite(const struct library *library, ElfW(Addr) word, ElfW(Addr) value)
{
	ElfW(Addr) page_size = getauxval(AT_PAGESZ);
	void *page = (void *)(word & ~(page_size - 1));
	int protection = protection_of(library, word, page_size);
	bool is_sealed = !(protection & PROT_WRITE);

	if (word % sizeof(value) || *(ElfW(Addr) *)word == value ||
	    (is_sealed && mprotect(page, page_size, protection | PROT_WRITE)))
		return;
	__atomic_store_n((ElfW(Addr) *)word, value, __ATOMIC_RELEASE);
	if (is_sealed)
		mprotect(page, page_size, protection);
}

static void rebind_table(const struct library *library, ElfW(Sxword) tag, ElfW(Sxword) size_tag,
			 symbol_chooser *choose)
{
	const ElfW(Rela) *table = table_of(library, tag);
	size_t count = table ? number_of(library, size_tag) / sizeof(*table) : 0;

	for (size_t i = 0; i < count; i++) {
		ElfW(Xword) type = ELF64_R_TYPE(table[i].r_info);

		if ((type != CALL_SLOT && type != ADDRESS_SLOT && type != POINTER) || table[i].r_addend)
			continue;

		struct symbol symbol = describe(library, ELF64_R_SYM(table[i].r_info));
		void *target = choose(&symbol);

		if (target)
			overwrite(library, library->base + table[i].r_offset, (ElfW(Addr))target);
	}
}

void library_rebind(const struct library *library, symbol_chooser *choose)
{
	rebind_table(library, DT_RELA, DT_RELASZ, choose);
	rebind_table(library, DT_JMPREL, DT_PLTRELSZ, choose);
}

void library_redefine(const struct library *library, symbol_chooser *choose)
{
	for (size_t i = 1, count = count_symbols(library); i < count; i++) {
		struct symbol symbol = describe(library, i);
		void *target = symbol.is_defined && symbol.is_function ? choose(&symbol) : NULL;

		if (target)
			overwrite(library, (ElfW(Addr)) & library->symbols[i].st_value,
				  (ElfW(Addr))target - library->base);
	}
}
