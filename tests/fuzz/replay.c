/* Stands in for libFuzzer: runs a target on each file that is named. */
#include "fuzz.h"

#include <sys/stat.h>

static void replay(const char *path)
{
	FILE *file = fopen(path, "rb");
	struct stat status;

	fprintf(stderr, "%s\n", path);
	REQUIRE(file && fstat(fileno(file), &status) == 0);

	/* No larger than the input, so that a sanitizer sees a read past its end. */
	size_t size = (size_t)status.st_size;
	uint8_t *data = malloc(size);

	REQUIRE(data && fread(data, 1, size, file) == size);
	LLVMFuzzerTestOneInput(data, size);
	free(data);
	fclose(file);
}

int main(int argc, char **argv)
{
	REQUIRE(argc > 1);
	for (int i = 1; i < argc; i++)
		replay(argv[i]);
	return 0;
}
