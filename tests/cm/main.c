/* Usage: roi run cm-suite [PATTERN] */
#include "support.h"

#include <stdlib.h>

int main(int argc, char **argv)
{
	/* Set by a test that runs it in a network namespace of its own. */
	if (!getenv("SUITE_EVERY_INTERFACE"))
		setenv("ROI_INTERFACE", "lo", 1);
	if (argc > 1)
		cmocka_set_test_filter(argv[1]);
	int failed = test_files() + test_addresses() + test_channels();
	failed += test_connections();
	if (!is_iwarp())
		failed += test_datagrams();
	if (!is_iwarp() && !is_sctp())
		failed += test_ports();
	failed += test_processes();
	return failed != 0;
}
