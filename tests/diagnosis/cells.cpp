// An optimized C++ solver with nonblocking collectives and a planted fault: cells FAULT BAD_RANKS.
#define OMPI_SKIP_MPICXX
#include <mpi.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <vector>

namespace mesh {
std::mutex table;

__attribute__((noinline)) void rebalance() {
    std::lock_guard<std::mutex> outer(table), inner(table);
}

__attribute__((noinline)) void release() {
    void *volatile block = malloc(64);
    free(block);
    free(block);
}
}  // namespace mesh

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    std::string fault = std::string(argv[2]).find('0' + rank) == std::string::npos ? "" : argv[1];
    std::vector<double> cells(8);
    for (int cycle = 0; cycle < 100000; cycle++) {
        usleep(40000);
        if (cycle == 20) fclose(fopen("struck", "w"));
        if (cycle == 25) {
            if (fault == "throw") cells.at(cycle) = 1;
            if (fault == "lock") mesh::rebalance();
            if (fault == "free") mesh::release();
            if (fault == "perror" && !fopen("/dev/null/restart.h5", "r")) perror("restart.h5"), exit(1);
            if (fault == "abort") fputs("the mesh is tangled\n", stderr), MPI_Abort(MPI_COMM_WORLD, 4);
            if (fault == "segv") *(volatile int *)0 = 1;
            if (fault == "peer") MPI_Send(&rank, 1, MPI_INT, 99, 0, MPI_COMM_WORLD);
            if (fault == "return") return 0;
        }
        MPI_Request request;
        MPI_Iallreduce(MPI_IN_PLACE, cells.data(), 8, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        printf("[%d] cycle %d, L2 error: %.2e\n", rank, cycle, 1.0 / (cycle + 1));
        fflush(stdout);
    }
    return MPI_Finalize();
}
