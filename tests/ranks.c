/* The MPI program of the tests and the benchmark. Each rank sends its number round a ring and prints
 * "rank R of N, L here, got P, sum S". With `hold` it then stays; with `clock` it prints when
 * MPI_Finalize returned. With `spawn` it first tries to, and fails if that works. With `socket`,
 * L counts the ranks on its socket.
 * Usage: ranks [abort|exit|crash RANK CODE | hold | clock | spawn | socket] */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

int main(int argc, char **argv) {
    const char *action = argc > 1 ? argv[1] : "";
    int rank, size, neighbours, previous, sum, near = MPI_COMM_TYPE_SHARED;
    struct timespec now;
    MPI_Comm node;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc == 4 && rank == atoi(argv[2])) {
        if (!strcmp(action, "abort"))
            MPI_Abort(MPI_COMM_WORLD, atoi(argv[3]));
        if (!strcmp(action, "crash"))
            raise(atoi(argv[3]));
        _exit(atoi(argv[3]));
    }
    while (argc == 4)
        pause();

    if (!strcmp(action, "spawn")) {
        MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
        if (!MPI_Comm_spawn("true", argv, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &node, MPI_ERRCODES_IGNORE))
            return 1;
    }
#ifdef OPEN_MPI
    if (!strcmp(action, "socket"))
        near = OMPI_COMM_TYPE_SOCKET;
#endif

    MPI_Comm_split_type(MPI_COMM_WORLD, near, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &neighbours);
    MPI_Sendrecv(&rank, 1, MPI_INT, (rank + 1) % size, 0, &previous, 1, MPI_INT, (rank + size - 1) % size, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d of %d, %d here, got %d, sum %d\n", rank, size, neighbours, previous, sum);
    fflush(stdout);
    while (!strcmp(action, "hold")) {
        MPI_Iprobe(MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, &sum, MPI_STATUS_IGNORE); /* sends what is queued */
        usleep(10000);
    }
    MPI_Comm_free(&node);
    MPI_Finalize();
    clock_gettime(CLOCK_MONOTONIC, &now);
    if (!strcmp(action, "clock"))
        printf("finalized at %lld.%09ld\n", (long long)now.tv_sec, now.tv_nsec);
    return 0;
}
