/* A ring of MPI ranks with the faults that real solvers have: heat FAULT BAD_RANK. Only rank 0 prints. */
#include <math.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *fault;
static int rank, size, bad;

static int strikes(const char *name, int step) { return bad && step >= 10 && !strcmp(fault, name); }

static void read_boundary(void) { sleep(100000); }

static void refine_mesh(void) { usleep(1200000); }

static double relax(int step) {
    usleep(50000);
    if (bad && step == 10) fclose(fopen("struck", "w"));
    if (strikes("hang", step)) read_boundary();
    if (strikes("spin", step)) for (volatile double change = 1; change > 0;) change = fabs(change);
    if (strikes("slow", step)) refine_mesh();
    if (strikes("segv", step)) *(volatile int *)0 = 1;
    if (strikes("kill", step)) raise(SIGKILL);
    if (strikes("stop", step)) raise(SIGSTOP);
    if (strikes("mismatch", step)) MPI_Barrier(MPI_COMM_WORLD);
    if (strikes("abort", step)) {
        fprintf(stderr, "negative density in cell 4711\n");
        MPI_Abort(MPI_COMM_WORLD, 3);
    }
    if (strikes("exit", step)) {
        fprintf(stderr, "Error: cannot open mesh.dat\n");
        exit(2);
    }
    return 1.0 / (step + 1);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    fault = argv[1];
    bad = rank == atoi(argv[2]);
    for (int step = 0; step < 100000; step++) {
        double change = relax(step), halo, total;
        MPI_Sendrecv(&change, 1, MPI_DOUBLE, (rank + 1) % size, 0, &halo, 1, MPI_DOUBLE, (rank + size - 1) % size, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Allreduce(&change, &total, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        if (!rank) printf("iteration %d: error %g\n", step, total), fflush(stdout);
    }
    return MPI_Finalize();
}
