/* `roi settings`: lists the settings and their values. */
#include "base/settings.h"
#include "cli/common/command.h"
#include "cli/common/output.h"

#include <stdio.h>

enum { NAME_WIDTH = 24, VALUE_WIDTH = 13 };

static const char *as_json;

static const char *value_of(const struct setting *setting)
{
	const char *given = setting_given(setting);

	return given ? given : setting->initial;
}

static json_t *settings_json(void)
{
	json_t *list = json_array();
	const struct setting *setting;

	for (size_t i = 0; (setting = setting_at(i)); i++)
		json_array_append_new(list,
				      json_pack("{ss ss so so ss ss}", "name", setting->name,
						"variable", setting_variable(setting).text, "value",
						json_optional(value_of(setting)), "default",
						json_optional(setting->initial), "accepts",
						setting_accepted(setting).text, "help", setting->help));
	return list;
}

static void print_row(const char *name, const char *value, const char *initial, const char *accepts)
{
	print_column(name, NAME_WIDTH);
	print_column(*value ? value : "-", VALUE_WIDTH);
	printf(" %-9s%s\n", *initial ? initial : "-", accepts);
}

static int show_settings(char **operands)
{
	const struct setting *setting;

	(void)operands;
	if (as_json)
		return print_json(settings_json());
	print_row("SETTING", "VALUE", "DEFAULT", "ACCEPTS");
	for (size_t i = 0; (setting = setting_at(i)); i++)
		print_row(setting->name, value_of(setting), setting->initial,
			  setting_accepted(setting).text);
	return EXIT_SUCCESS;
}

const struct command settings_command = {
	.name = "settings",
	.synopsis = "[--json] [SETTINGS]",
	.summary = "Show every setting and its value",
	.description = "Shows each setting as a program started from here would have it. An option "
		       "overrides its variable, and a variable overrides the default.",
	.examples = "  roi settings\n"
		    "  ROI_LINK=tcp roi settings --json\n",
	.flags = (const struct flag[]){{"json", NULL, "Print an array of objects.", &as_json}, {0}},
	.run = show_settings,
};
