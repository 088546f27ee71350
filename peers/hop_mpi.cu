// `streamwire bench latency` over CUDA-aware MPI, which knows no streams, so the sender first waits for its kernel.
//
//   nvcc -O2 -arch=native -ccbin mpicxx hop_mpi.cu -o hop_mpi
//   mpirun -n 2 ./hop_mpi BYTES:ROUNDS...
#include "hop.cuh"
#include "mpi_job.h"

int main(int argc, char** argv) {
  limit::start();
  const std::vector<Trial> trials = parse_trials(argc, argv);
  open_gpu();
  const Job job;
  const int peer = job.peer();
  const GpuEnd end{device_zeros<Byte>(largest(trials)), device_zeros<Byte>(largest(trials)), new_stream()};
  Table<GpuEnd> table{end, job.rank, Job::barrier};
  for (const Trial trial : trials) {
    const auto send = [&] {
      check(cudaStreamSynchronize(end.stream));
      MPI_Send(end.outgoing, int(trial.bytes), MPI_BYTE, peer, 0, MPI_COMM_WORLD);
    };
    const auto receive = [&] {
      MPI_Recv(end.incoming, int(trial.bytes), MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    };
    table.measure_rally("plain", trial, send, receive);
  }
}
