/* Taking call stacks, which is cheap, and naming their frames, which waits for a finding. */
#include "base/log.h"
#include "check/records.h"

#include <dwarf.h>
#include <elfutils/libdwfl.h>
#include <execinfo.h>
#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_FRAMES = 32, NAME_SIZE = 256 };

struct stack {
	int depth;
	void *frames[MOST_FRAMES];
};

struct printer {
	FILE *out;
	unsigned count;
	bool reached_main;
};

static int compare_stacks(const void *a, const void *b)
{
	const struct stack *first = a, *second = b;

	if (first->depth != second->depth)
		return first->depth - second->depth;
	return memcmp(first->frames, second->frames, (size_t)first->depth * sizeof(void *));
}

static const struct stack *intern(const struct stack *stack)
{
	struct stack **known = tfind(stack, &records.stacks, compare_stacks);

	if (known)
		return *known;

	struct stack *copy = records_allocate(sizeof(*copy));

	*copy = *stack;
	records_index(copy, &records.stacks, compare_stacks);
	return copy;
}

const struct stack *stack_here(void)
{
	struct stack stack;

	stack.depth = backtrace(stack.frames, MOST_FRAMES);
	records_lock();
	const struct stack *kept = intern(&stack);
	records_unlock();
	return kept;
}

static void print_frame(struct printer *printer, const char *function, const char *where)
{
	char safe_function[NAME_SIZE], safe_where[2 * NAME_SIZE];

	log_escape(safe_function, sizeof(safe_function), function ? function : "??");
	log_escape(safe_where, sizeof(safe_where), where);
	fprintf(printer->out, "    #%u %s %s\n", printer->count++, safe_function, safe_where);
	printer->reached_main |= function && !strcmp(function, "main");
}

static void print_line(struct printer *printer, const char *function, const char *file, int line)
{
	char where[2 * NAME_SIZE];

	snprintf(where, sizeof(where), "%s:%d", file ? file : "??", line);
	print_frame(printer, function, where);
}

/* Clang writes no table of address ranges, and then each unit must be asked. */
static Dwarf_Die *unit_at(Dwfl_Module *module, Dwarf_Addr address, Dwarf_Addr *bias)
{
	Dwarf_Die *unit = dwfl_module_addrdie(module, address, bias);

	if (unit && dwarf_haspc(unit, address - *bias) > 0)
		return unit;
	for (unit = NULL; (unit = dwfl_module_nextcu(module, unit, bias));)
		if (dwarf_haspc(unit, address - *bias) > 0)
			break;
	return unit;
}

static Dwarf_Word number_of(Dwarf_Die *entry, unsigned name)
{
	Dwarf_Attribute attribute;
	Dwarf_Word number = 0;

	dwarf_formudata(dwarf_attr(entry, name, &attribute), &number);
	return number;
}

/* The scopes around an address as it was compiled, innermost first. The caller frees them. */
static int scopes_at(Dwarf_Die *unit, Dwarf_Addr address, Dwarf_Die **scopes)
{
	Dwarf_Die *lexical = NULL;
	int count = dwarf_getscopes(unit, address, &lexical);

	if (count > 0)
		count = dwarf_getscopes_die(&lexical[0], scopes);
	free(lexical);
	return count;
}

/* Posting and polling are inline functions of verbs.h, so one address is often several frames. */
static bool print_source(struct printer *printer, Dwfl_Module *module, Dwarf_Addr address)
{
	Dwarf_Addr bias = 0;
	Dwarf_Die *unit = unit_at(module, address, &bias), *scopes = NULL;
	Dwarf_Line *source = unit ? dwarf_getsrc_die(unit, address - bias) : NULL;
	Dwarf_Files *files;
	int line;

	if (!source || dwarf_lineno(source, &line) || dwarf_getsrcfiles(unit, &files, NULL))
		return false;

	const char *file = dwarf_linesrc(source, NULL, NULL), *function = NULL;
	int count = scopes_at(unit, address - bias, &scopes);

	for (int i = 0; i < count && !function; i++) {
		if (dwarf_tag(&scopes[i]) == DW_TAG_subprogram)
			function = dwarf_diename(&scopes[i]);
		if (dwarf_tag(&scopes[i]) != DW_TAG_inlined_subroutine)
			continue;
		print_line(printer, dwarf_diename(&scopes[i]), file, line);
		file = dwarf_filesrc(files, number_of(&scopes[i], DW_AT_call_file), NULL, NULL);
		line = (int)number_of(&scopes[i], DW_AT_call_line);
	}
	print_line(printer, function ? function : dwfl_module_addrname(module, address), file, line);
	free(scopes);
	return true;
}

static bool is_ours(const char *library)
{
	return !strncmp(library, "libroi.", strlen("libroi.")) ||
	       !strncmp(library, "libroi-", strlen("libroi-"));
}

static void print_address(struct printer *printer, Dwfl *process, Dwarf_Addr address)
{
	Dwfl_Module *module = process ? dwfl_addrmodule(process, address) : NULL;
	Dwarf_Addr start = 0;
	const char *path =
		module ? dwfl_module_info(module, NULL, &start, NULL, NULL, NULL, NULL, NULL) : "";
	char where[2 * NAME_SIZE];

	if (is_ours(basename(path)) || (module && print_source(printer, module, address)))
		return;
	snprintf(where, sizeof(where), "(%s+%#" PRIx64 ")", basename(path), address - start);
	print_frame(printer, module ? dwfl_module_addrname(module, address) : NULL, where);
}

void stack_print(FILE *out, const struct stack *stack)
{
	/* The standard search for debug files may ask a server, so only local ones are used. */
	static const Dwfl_Callbacks local_files = {.find_elf = dwfl_linux_proc_find_elf,
						   .find_debuginfo = dwfl_build_id_find_debuginfo};
	struct printer printer = {.out = out};
	Dwfl *process = dwfl_begin(&local_files);

	if (process) {
		dwfl_linux_proc_report(process, gettid());
		dwfl_report_end(process, NULL, NULL);
	}
	/* A return address is just past its call. AddressSanitizer's backtrace() adds a first frame. */
	for (int i = 1; i < stack->depth && !printer.reached_main; i++)
		print_address(&printer, process, (uintptr_t)stack->frames[i] - 1);
	dwfl_end(process);
}
