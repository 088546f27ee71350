// `streamwire bench latency` over NCCL. It refuses two ranks of one host on one GPU, so each names a host of its own,
// and they talk over the network.
//
//   nvcc -O2 -arch=native -ccbin mpicxx hop_nccl.cu -lnccl -o hop_nccl
//   NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 mpirun -n 2 ./hop_nccl BYTES:ROUNDS...
#include <nccl.h>

#include "hop.cuh"
#include "mpi_job.h"

static ncclComm_t comm;

static void check(ncclResult_t status) {
  if (status != ncclSuccess) fail(ncclGetErrorString(status));
}

int main(int argc, char** argv) {
  limit::start();
  const std::vector<Trial> trials = parse_trials(argc, argv);
  open_gpu();
  const Job job;
  const int peer = job.peer();
  const GpuEnd end{device_zeros<Byte>(largest(trials)), device_zeros<Byte>(largest(trials)), new_stream()};

  setenv("NCCL_HOSTID", job.rank == 0 ? "first" : "second", 1);
  ncclUniqueId id;
  if (job.rank == 0) check(ncclGetUniqueId(&id));
  job.share(id);
  check(ncclCommInitRank(&comm, job.size, id, job.rank));
  limit::release = [] {
    limit::release = nullptr;
    ncclCommAbort(comm);
  };

  Table<GpuEnd> table{end, job.rank, Job::barrier};
  for (const Trial trial : trials) {
    table.measure_rally(
        "plain", trial, [&] { check(ncclSend(end.outgoing, trial.bytes, ncclUint8, peer, comm, end.stream)); },
        [&] { check(ncclRecv(end.incoming, trial.bytes, ncclUint8, peer, comm, end.stream)); });
  }
  limit::release = nullptr;
  check(ncclCommDestroy(comm));
}
