#include "cli/common/options.h"

#include "base/error.h"
#include "base/nics.h"
#include "base/settings.h"
#include "cli/common/output.h"
#include "cli/common/values.h"
#include "fabric/endpoint.h"
#include "stream/tls.h"

#include <errno.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { HELP_INDENT = 6, NAME_SIZE = 128 };

bool is_help_option(const char *argument)
{
	return !strcmp(argument, "--help") || !strcmp(argument, "-h");
}

static const char *dashes(const char *name)
{
	return name[1] ? "--" : "-";
}

static void print_option(const char *name, const char *placeholder, const char *initial,
			 const char *help)
{
	printf("  %s%s", dashes(name), name);
	if (placeholder)
		printf(" %s", placeholder);
	if (*initial)
		printf("  (default %s)", initial);
	putchar('\n');
	print_paragraph(help, HELP_INDENT);
}

/* The settings that matter to a command, and then NULL. */
static const struct setting *setting_of(const struct command *command, size_t index)
{
	if (!command->settings)
		return setting_at(index);
	return command->settings[index] ? setting_named(command->settings[index]) : NULL;
}

void print_command_help(const struct command *command)
{
	const struct setting *setting;

	printf("Usage: roi %s %s\n\n", command->name, command->synopsis);
	print_paragraph(command->description, 0);
	printf("\nExamples:\n%s", command->examples);
	if (command->flags)
		puts("\nOptions:");
	for (const struct flag *flag = command->flags; flag && flag->name; flag++)
		print_option(flag->name, flag->placeholder, "", flag->help);
	if (setting_of(command, 0))
		puts("\nSettings (--some-name is also the variable ROI_SOME_NAME):");
	for (size_t i = 0; (setting = setting_of(command, i)); i++)
		print_option(setting->name, setting_is_bare(setting) ? NULL : setting->words,
			     setting->initial, setting->help);
}

static const struct flag *flag_named(const struct command *command, const char *name)
{
	for (const struct flag *flag = command->flags; flag && flag->name; flag++)
		if (!strcmp(flag->name, name))
			return flag;
	return NULL;
}

static int refuse_option(const struct command *command, const char *option)
{
	const struct setting *setting = setting_resembling(option + strspn(option, "-"));
	char accepted[1024] = "--help";
	size_t used = strlen(accepted);

	if (setting)
		return complain(EXIT_USAGE, "unknown option %s; did you mean --%s? It takes %s", option,
				setting->name, setting_accepted(setting).text);
	for (const struct flag *flag = command->flags; flag && flag->name; flag++)
		used += (size_t)snprintf(accepted + used, sizeof(accepted) - used, ", %s%s",
					 dashes(flag->name), flag->name);
	for (size_t i = 0; used < sizeof(accepted) && (setting = setting_of(command, i)); i++)
		used += (size_t)snprintf(accepted + used, sizeof(accepted) - used, ", --%s",
					 setting->name);
	return complain(EXIT_USAGE, "unknown option %s; roi %s takes %s", option, command->name,
			accepted);
}

static int take_setting(const struct setting *setting, const char *value)
{
	if (!value || (!*value && setting_needs_value(setting)))
		return complain(EXIT_USAGE, "--%s needs a value: %s", setting->name,
				setting_accepted(setting).text);

	struct setting_text label;

	snprintf(label.text, sizeof(label.text), "--%s", setting->name);
	const char *objection = setting_objection(setting, label.text, value);
	if (objection)
		return complain(EXIT_USAGE, "%s", objection);
	if (setenv(setting_variable(setting).text, value, true))
		return complain(EXIT_FAILURE, "cannot set --%s: %s", setting->name, strerror(errno));
	return EXIT_SUCCESS;
}

static int take_flag(const struct flag *flag, const char *value)
{
	if (flag->placeholder && !value)
		return complain(EXIT_USAGE, "%s%s needs a value: %s", dashes(flag->name), flag->name,
				flag->placeholder);
	if (!flag->placeholder && value)
		return complain(EXIT_USAGE, "--%s takes no value", flag->name);
	*flag->given = value ? value : flag->name;
	return EXIT_SUCCESS;
}

/* Whether the word after an option is its value. */
static bool is_value_of(const struct setting *setting, const struct flag *flag, const char *word)
{
	if (!word || !strncmp(word, "--", 2))
		return false;
	if (setting && setting_is_bare(setting))
		return !strcmp(word, "on") || !strcmp(word, "off");
	return setting || flag->placeholder;
}

/* Takes --name, --name=value, --name value, -n value or -nvalue, and moves `*next` past it. */
static int take_option(const struct command *command, char ***next)
{
	const char *argument = *(*next)++, *equals = strchrnul(argument, '=');
	const char *value = *equals ? equals + 1 : NULL;
	char option[NAME_SIZE];

	snprintf(option, sizeof(option), "%.*s", (int)(equals - argument), argument);
	char letter[] = {option[1], '\0'};
	const char *name = option[1] == '-' ? option + 2 : letter;

	if (name == letter && *letter && option[2])
		value = argument + 2;

	const struct setting *setting = setting_named(name);
	const struct flag *flag = flag_named(command, name);
	if (!setting && !flag)
		return refuse_option(command, option);
	if (!value && is_value_of(setting, flag, **next))
		value = *(*next)++;
	if (!value && setting && setting_is_bare(setting))
		value = "on";
	return setting ? take_setting(setting, value) : take_flag(flag, value);
}

static bool is_absent(const char *interface)
{
	return *interface && !if_nametoindex(interface) && errno == ENODEV;
}

const char *find_absent_interface(char name[INTERFACE_TEXT_SIZE])
{
	struct nic_spec nic;

	for (unsigned i = 0; nics_at(settings()->nics, i, &nic); i++) {
		snprintf(name, INTERFACE_TEXT_SIZE, "%s", nic.interface);
		if (is_absent(name))
			return "--nics";
	}
	for (const char *list = settings()->interface; *list; list += *list == ',') {
		size_t length = strcspn(list, ",");

		snprintf(name, INTERFACE_TEXT_SIZE, "%.*s", (int)length, list);
		if (is_absent(name))
			return "--interface";
		list += length;
	}
	return NULL;
}

/* Their names are looked up later, by whoever calls them. */
static bool managers_are_well_formed(void)
{
	struct host_port manager = {0};
	char item[FABRIC_ITEM_SIZE];

	for (const char *list = settings()->manager; list && *list;) {
		list = fabric_take_item(list, item);
		if (!read_host_port(item, NULL, 1, &manager))
			return false;
	}
	return true;
}

static int check_environment(void)
{
	if (settings_load() != ROI_OK || tls_start() != ROI_OK)
		return complain(EXIT_USAGE, "%s", error_message());
	if (!managers_are_well_formed())
		return EXIT_USAGE;
	if (!strcmp(settings()->pcap, "-"))
		return complain(EXIT_USAGE,
				"--pcap needs a file, since standard output is the program's");
	for (char **entry = environ; *entry; entry++) {
		int length = (int)strcspn(*entry, "=");

		if (settings_variable_is_stray(*entry))
			caution("%.*s is not one of roi's settings, which `roi settings` lists; "
				"--ignore-env %.*s silences this",
				length, *entry, length, *entry);
	}
	return EXIT_SUCCESS;
}

int invoke(const struct command *command, char **arguments)
{
	int status;

	while (*arguments && (**arguments == '-' || (command->subject && !*command->subject))) {
		if (**arguments != '-') {
			*command->subject = *arguments++;
			continue;
		}
		if (!strcmp(*arguments, "--")) {
			arguments++;
			break;
		}
		if (is_help_option(*arguments)) {
			print_command_help(command);
			return EXIT_SUCCESS;
		}
		if ((status = take_option(command, &arguments)))
			return status;
	}
	if (*arguments && command->subject && !*command->subject)
		*command->subject = *arguments++;
	if (*arguments && !command->takes_operands)
		return complain(EXIT_USAGE, "unexpected \"%s\"; the usage is: roi %s %s", *arguments,
				command->name, command->synopsis);
	status = check_environment();
	return status ? status : command->run(arguments);
}
