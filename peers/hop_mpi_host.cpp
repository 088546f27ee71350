// `streamwire bench latency --memory host` over any MPI.
//
//   mpicxx -O2 -std=c++17 hop_mpi_host.cpp -o hop_mpi_host
//   mpirun -n 2 ./hop_mpi_host BYTES:ROUNDS...
#include "hop.h"
#include "mpi_job.h"

int main(int argc, char** argv) {
  limit::start();
  const std::vector<Trial> trials = parse_trials(argc, argv);
  const Job job;
  const int peer = job.peer();
  std::vector<Byte> outgoing(largest(trials)), incoming(largest(trials));
  Table<HostEnd> table{{outgoing.data(), incoming.data()}, job.rank, Job::barrier};
  for (const Trial trial : trials) {
    const int count = int(trial.bytes);
    table.measure_rally(
        "plain", trial, [&] { MPI_Send(outgoing.data(), count, MPI_BYTE, peer, 0, MPI_COMM_WORLD); },
        [&] { MPI_Recv(incoming.data(), count, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); });
  }
}
