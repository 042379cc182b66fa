/* MPI ranks that talk only to their neighbours, or to a master: waves FAULT BAD_RANKS. stdout is never flushed. */
#include <assert.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *fault;
static int rank, size, bad;

static int strikes(const char *name, int step) { return bad && step >= 10 && !strcmp(fault, name); }

static double flux(volatile double x) { for (int i = 0; i < 500; i++) x = x * 0.5 + 1; return x; }

static double limiter(volatile double x) { for (int i = 0; i < 500; i++) x = x * 0.25 + 1; return x; }

static void converge(void) { for (double x = 1; x > 0;) x = limiter(flux(x)); }

static void exchange(void) {
    double out[2] = {0}, in[2][2];
    int sides[2] = {rank ? rank - 1 : MPI_PROC_NULL, rank + 1 < size ? rank + 1 : MPI_PROC_NULL};
    MPI_Request requests[4];
    for (int i = 0; i < 2; i++) {
        MPI_Irecv(in[i], 2, MPI_DOUBLE, sides[i], 0, MPI_COMM_WORLD, requests + i);
        MPI_Isend(out, 2, MPI_DOUBLE, sides[i], 0, MPI_COMM_WORLD, requests + 2 + i);
    }
    MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
}

static void fetch_table(void) {
    int table;
    MPI_Recv(&table, 1, MPI_INT, MPI_ANY_SOURCE, 99, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void farm(void) {
    MPI_Status from;
    for (int item = 0;; item++) {
        int result = 0;
        if (rank) {
            usleep(900000);
            MPI_Send(&result, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(&result, 1, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &from);
            fclose(fopen("struck", "w"));
        }
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    fault = argv[1];
    bad = strchr(argv[2], '0' + rank) != NULL;
    if (!strcmp(fault, "farm")) farm();
    for (int step = 0; step < 100000; step++) {
        double one = 1, sum;
        volatile int cells = !strikes("divide", step);
        usleep(30000);
        if (bad && step == 10) fclose(fopen("struck", "w"));
        if (strikes("loop", step)) converge();
        if (strikes("receive", step)) fetch_table();
        if (strikes("finalize", step)) break;
        if (strikes("return", step)) return 0;
        if (strikes("quiet-abort", step)) MPI_Abort(MPI_COMM_WORLD, 1);
        if (strikes("stdout-abort", step)) printf("CFL condition violated\n"), fflush(stdout), MPI_Abort(MPI_COMM_WORLD, 1);
        if (strikes("bad-peer", step)) MPI_Send(&one, 1, MPI_DOUBLE, size, 0, MPI_COMM_WORLD);
        if (strikes("slow", step)) usleep(400000);
        assert(!strikes("assert", step));
        one = step / cells;
        exchange();
        if (argc > 3) MPI_Allreduce(&one, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        if (!rank) printf("t=%.2f\n", step * 0.01);
    }
    return MPI_Finalize();
}
