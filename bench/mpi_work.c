/* A short MPI job from its start up to MPI_Finalize: small reductions, all-to-all exchanges of 64 KiB,
 * and one-sided increments. It checks its results, and prints each figure as "name value".
 *
 *   mpi_work REDUCTIONS EXCHANGES INCREMENTS */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { SHARE = 65536 / sizeof(int) };

static int rank, ranks;

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void expect(int holds, const char *what)
{
	if (holds)
		return;
	fprintf(stderr, "rank %d: %s\n", rank, what);
	MPI_Abort(MPI_COMM_WORLD, 1);
}

static void reduce(int rounds)
{
	for (int round = 0; round < rounds; round++) {
		int sum = rank + round;

		MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
		expect(sum == ranks * (ranks - 1) / 2 + ranks * round, "a sum is wrong");
	}
}

static int word(int from, int to, int index, int round)
{
	return (from * ranks + to) * (int)SHARE + index + round;
}

static void exchange(int rounds)
{
	int(*out)[SHARE] = calloc(2 * (size_t)ranks, sizeof(*out)), (*in)[SHARE] = out + ranks;

	for (int round = 0; round < rounds; round++) {
		for (int peer = 0; peer < ranks; peer++)
			for (int i = 0; i < (int)SHARE; i++)
				out[peer][i] = word(rank, peer, i, round);
		MPI_Alltoall(out, SHARE, MPI_INT, in, SHARE, MPI_INT, MPI_COMM_WORLD);
		for (int peer = 0; peer < ranks; peer++)
			for (int i = 0; i < (int)SHARE; i++)
				expect(in[peer][i] == word(peer, rank, i, round), "a share is wrong");
	}
	free(out);
}

static void increment(int rounds)
{
	int far = (rank + ranks / 2) % ranks;
	long *counter, one = 1, seen;
	MPI_Win window;

	if (!rounds)
		return;
	MPI_Win_allocate(sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &counter, &window);
	*counter = 0;
	MPI_Barrier(MPI_COMM_WORLD);
	MPI_Win_lock_all(0, window);
	for (int round = 0; round < rounds; round++) {
		MPI_Fetch_and_op(&one, &seen, MPI_LONG, far, 0, MPI_SUM, window);
		MPI_Win_flush(far, window);
		expect(seen == round, "a counter is wrong");
	}
	MPI_Win_unlock_all(window);
	MPI_Win_free(&window);
}

static void end_phase(const char *name, double *since)
{
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0)
		printf("%s_s %.6f\n", name, now() - *since);
	*since = now();
}

int main(int argc, char **argv)
{
	double start = now(), phase = start;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	expect(argc == 4, "usage: mpi_work REDUCTIONS EXCHANGES INCREMENTS");
	end_phase("start", &phase);
	reduce((int)strtol(argv[1], NULL, 10));
	end_phase("reduce", &phase);
	exchange((int)strtol(argv[2], NULL, 10));
	end_phase("exchange", &phase);
	increment((int)strtol(argv[3], NULL, 10));
	end_phase("increment", &phase);
	end_phase("job", &start);
	fflush(stdout);
	return MPI_Finalize();
}
