// `streamwire bench latency` over NVSHMEM, as a put with a signal: on a stream for each trial, and then at 16 B inside
// a kernel and in a graph. Ranks that share a GPU need MPS, and shares of it that add up to no more than the whole.
//
//   nvcc -O2 -arch=native -ccbin mpicxx -rdc=true hop_nvshmem.cu -lnvshmem_host -lnvshmem_device -lcuda -o hop_nvshmem
//   CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=50 mpirun -n 2 ./hop_nvshmem BYTES:ROUNDS...
#include "hop.cuh"
#include "nvshmem_job.cuh"

// As in `streamwire bench partitioned`, and `latency --graph`.
constexpr int kSmall = 16, kRoundsInKernel = 500, kRoundsInGraph = 50, kGraphs = 2;
// The signals: one for streams, one for kernels, and one for each round of each graph.
enum { kOnStream, kInKernel, kInGraph, kSignals = kInGraph + kGraphs * kRoundsInGraph };

__global__ void rally(const Byte* outgoing, Byte* incoming, uint64_t* signal, uint64_t played, int peer) {
  const bool serves = peer == 1;
  for (int round = 0; round < kRoundsInKernel; round++) {
    played++;
    if (!serves) nvshmem_signal_wait_until(signal, NVSHMEM_CMP_GE, played);
    nvshmem_putmem_signal(incoming, outgoing, kSmall, signal, played, NVSHMEM_SIGNAL_SET, peer);
    if (serves) nvshmem_signal_wait_until(signal, NVSHMEM_CMP_GE, played);
  }
}

int main(int argc, char** argv) {
  limit::start();
  const std::vector<Trial> trials = parse_trials(argc, argv);
  open_gpu();
  const Job job;
  const int peer = job.peer();
  start_nvshmem(job);
  const GpuEnd end{symmetric_zeros<Byte>(largest(trials)), symmetric_zeros<Byte>(largest(trials)), new_stream()};
  uint64_t* const signals = symmetric_zeros<uint64_t>(kSignals);
  release_on_failure(signals, kSignals);
  Table<GpuEnd> table{end, job.rank, Job::barrier};

  const auto put = [&](size_t bytes, int signal, uint64_t value) {
    nvshmemx_putmem_signal_on_stream(end.incoming, end.outgoing, bytes, signals + signal, value, NVSHMEM_SIGNAL_SET,
                                     peer, end.stream);
  };
  const auto await = [&](int signal, uint64_t value) {
    nvshmemx_signal_wait_until_on_stream(signals + signal, NVSHMEM_CMP_GE, value, end.stream);
  };

  uint64_t puts = 0, waits = 0;
  for (const Trial trial : trials)
    table.measure_rally("plain", trial, [&] { put(trial.bytes, kOnStream, ++puts); }, [&] { await(kOnStream, ++waits); });

  uint64_t played = 0;
  const auto launch = [&] {
    rally<<<1, 1, 0, end.stream>>>(end.outgoing, end.incoming, signals + kInKernel, played, peer);
    played += kRoundsInKernel;
  };
  table.measure("kernel", {kSmall, kRoundsInKernel}, launch, 0);

  // A graph freezes a signal's value, so it ends by lowering its signals. The peer is by then in the other graph.
  std::vector<cudaGraphExec_t> graphs;
  for (int first = kInGraph; first < kSignals; first += kRoundsInGraph) {
    graphs.push_back(capture(end.stream, [&] {
      int raised = first, awaited = first;
      table.rally(kRoundsInGraph, [&] { put(kSmall, raised++, 1); }, [&] { await(awaited++, 1); });
      check(cudaMemsetAsync(signals + first, 0, kRoundsInGraph * sizeof *signals, end.stream));
    }));
  }
  table.measure("graph", {kSmall, kGraphs * kRoundsInGraph}, [&] {
    for (const cudaGraphExec_t graph : graphs) check(cudaGraphLaunch(graph, end.stream));
  });

  limit::release = nullptr;
  nvshmem_finalize();
}
