/* An ordinary TCP program: `socket_echo PORT` echoes, and `socket_echo PORT HOST` checks the echo. */
#include <err.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { BLOCK = 32 * 1024, BLOCKS = 128 };

static void write_all(int fd, const char *bytes, ssize_t length)
{
	for (ssize_t done; length; bytes += done, length -= done)
		if ((done = write(fd, bytes, length)) < 0)
			err(1, "write");
}

static void read_all(int fd, char *bytes, ssize_t length)
{
	for (ssize_t done; length; bytes += done, length -= done)
		if ((done = read(fd, bytes, length)) <= 0)
			err(1, "read");
}

static void serve(int listener, const struct addrinfo *address)
{
	char block[BLOCK];
	int fd;

	if (bind(listener, address->ai_addr, address->ai_addrlen) || listen(listener, 1) ||
	    (fd = accept(listener, NULL, NULL)) < 0)
		err(1, "listen");
	for (ssize_t length; (length = read(fd, block, sizeof(block))) > 0;)
		write_all(fd, block, length);
	close(fd);
}

static void check(int fd, const struct addrinfo *address)
{
	char sent[BLOCK], echoed[BLOCK];

	if (connect(fd, address->ai_addr, address->ai_addrlen))
		err(1, "connect");
	for (int round = 0; round < BLOCKS; round++) {
		for (int i = 0; i < BLOCK; i++)
			sent[i] = (char)(round + i % 251);
		write_all(fd, sent, BLOCK);
		read_all(fd, echoed, BLOCK);
		if (memcmp(sent, echoed, BLOCK) != 0)
			errx(1, "block %d came back changed", round);
	}
	printf("%d bytes came back\n", BLOCK * BLOCKS);
}

int main(int argc, char **argv)
{
	struct addrinfo hints = {
		.ai_flags = AI_PASSIVE, .ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
	struct addrinfo *address;

	if (argc < 2 || getaddrinfo(argv[2], argv[1], &hints, &address))
		errx(2, "usage: socket_echo PORT [HOST]");
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	(argc == 2 ? serve : check)(fd, address);
	freeaddrinfo(address);
	return close(fd) != 0;
}
