// `streamwire bench latency` with nothing but the driver, between two processes on one GPU. It needs MPS.
//
//   nvcc -O2 -arch=native hop_floor.cu -lcuda -o hop_floor
//   ./hop_floor BYTES:ROUNDS...
//
//   memcpy      A copy into the peer's buffer, and a memop that raises its counter. Nothing waits for the receiver.
//   rendezvous  The same, once the receiver has raised a counter to say that its buffer is free.
//   kernels     That rendezvous at 16 B, by a kernel at each end that may start before the one ahead of it has ended.
//   graph       Those kernels in a graph.
#include <cuda.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <new>

#include "hop.cuh"

// Each counter has a line of the cache to itself. Kernels keep their own count of rounds, so that a graph can repeat.
constexpr int kLine = 16;
enum { kPut = 0, kFree = kLine, kFull = 2 * kLine, kKernelFree = 3 * kLine, kKernelFull = 4 * kLine, kWords = 5 * kLine };
constexpr int kRoundsInGraph = 50, kReplays = 2;

// Memory that both processes see.
struct Meeting {
  std::atomic<unsigned> arrivals{0};
  cudaIpcMemHandle_t buffers[2], counters[2];
};

static void check(CUresult status) {
  const char* cause = "the driver failed";
  if (status == CUDA_SUCCESS) return;
  cuGetErrorString(status, &cause);
  fail(cause);
}

// Shows the peer an allocation, and maps the one that it shows.
template <class T>
static T* swap(T* ours, cudaIpcMemHandle_t (&handles)[2], Table<GpuEnd>& table) {
  void* theirs;
  check(cudaIpcGetMemHandle(&handles[table.rank], ours));
  table.barrier();
  check(cudaIpcOpenMemHandle(&theirs, handles[1 - table.rank], cudaIpcMemLazyEnablePeerAccess));
  return static_cast<T*>(theirs);
}

// One end of a rendezvous: the sender, if it has something to send.
__global__ void meet(const uint4* from, uint4* to, volatile uint64_t* awaited, volatile uint64_t* raised,
                     uint64_t* rounds) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
#endif
  const uint64_t round = ++*rounds;
  if (!from) *raised = round;
  while (*awaited < round) continue;
  if (!from) return;
  *to = *from;
  __threadfence_system();
  *raised = round;
}

static void play(int rank, Meeting& meeting, const std::vector<Trial>& trials) {
  limit::start();
  open_gpu();
  // Small allocations share a block, which only one handle can open.
  constexpr size_t kBlock = 2 << 20;
  const size_t bytes = std::max(largest(trials), kBlock);
  const GpuEnd end{device_zeros<Byte>(bytes), device_zeros<Byte>(bytes), new_stream()};
  uint64_t *const ours = device_zeros<uint64_t>(kBlock / sizeof(uint64_t)), *const rounds = ours + kWords;
  release_on_failure(ours, kWords);
  unsigned expected = 0;
  const auto barrier = [&] {
    expected += 2;
    for (meeting.arrivals++; meeting.arrivals < expected;) continue;
  };
  Table<GpuEnd> table{end, rank, barrier};
  Byte* const target = swap(end.incoming, meeting.buffers, table);
  uint64_t* const theirs = swap(ours, meeting.counters, table);

  const auto copy = [&](size_t len) { check(cudaMemcpyAsync(target, end.outgoing, len, cudaMemcpyDefault, end.stream)); };
  const auto raise = [&](int counter, uint64_t value) {
    check(cuStreamWriteValue64(end.stream, CUdeviceptr(theirs + counter), value, 0));
  };
  const auto await = [&](int counter, uint64_t value) {
    check(cuStreamWaitValue64(end.stream, CUdeviceptr(ours + counter), value, CU_STREAM_WAIT_VALUE_GEQ));
  };

  uint64_t sends = 0, receives = 0;
  for (const Trial trial : trials)
    table.measure_rally("memcpy", trial, [&] { copy(trial.bytes), raise(kPut, ++sends); }, [&] { await(kPut, ++receives); });

  const auto offer = [&] {
    CUstreamBatchMemOpParams steps[2]{};
    steps[0].writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_64;
    steps[0].writeValue.address = CUdeviceptr(theirs + kFree);
    steps[0].writeValue.value64 = ++receives;
    steps[1].waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_64;
    steps[1].waitValue.address = CUdeviceptr(ours + kFull);
    steps[1].waitValue.value64 = receives;
    steps[1].waitValue.flags = CU_STREAM_WAIT_VALUE_GEQ;
    check(cuStreamBatchMemOp(end.stream, 2, steps, 0));
  };
  for (const Trial trial : trials)
    table.measure_rally("rendezvous", trial, [&] { await(kFree, ++sends), copy(trial.bytes), raise(kFull, sends); }, offer);

  int major;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t shape{dim3(1), dim3(1), 0, end.stream, &early, major >= 9 ? 1u : 0u};
  const auto launch = [&](const Byte* from, int awaited, int raised, uint64_t* count) {
    check(cudaLaunchKernelEx(&shape, meet, reinterpret_cast<const uint4*>(from), reinterpret_cast<uint4*>(target),
                             ours + awaited, theirs + raised, count));
  };
  const auto send = [&] { launch(end.outgoing, kKernelFree, kKernelFull, rounds); };
  const auto receive = [&] { launch(nullptr, kKernelFull, kKernelFree, rounds + kLine); };
  table.measure_rally("kernels", {sizeof(uint4), kRoundsInGraph}, send, receive);

  const cudaGraphExec_t graph = capture(end.stream, [&] { table.rally(kRoundsInGraph, send, receive); });
  table.measure("graph", {sizeof(uint4), kReplays * kRoundsInGraph}, [&] {
    for (int replay = 0; replay < kReplays; replay++) check(cudaGraphLaunch(graph, end.stream));
  });
  limit::release = nullptr;
}

int main(int argc, char** argv) {
  const std::vector<Trial> trials = parse_trials(argc, argv);
  void* page = mmap(nullptr, sizeof(Meeting), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) fail("out of memory");
  Meeting& meeting = *new (page) Meeting;
  // The ranks are children, so that the program is not over until both are.
  for (const int rank : {0, 1}) {
    const pid_t child = fork();
    if (child < 0) fail("cannot start a rank");
    if (child > 0) continue;
    play(rank, meeting, trials);
    return 0;
  }
  bool has_failed = false;
  for (int status; wait(&status) > 0;) has_failed |= status != 0;
  return has_failed;
}
