// Two processes: graphs that the program captures itself. Any arguments name the cases to run.

#include <unistd.h>

#include <functional>
#include <streamwire_device.cuh>

#include "cases.cuh"

#define CUDA(call) EXPECT((call) == cudaSuccess)

constexpr int REPLAYS = 20, LONG = 1 << 16, PARTITIONS = 8;

static sw_comm_t *comm;
static int rank, peer;
static cudaStream_t stream;
static sw_stream_t order, worker;
static cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;

// In pinned memory, for kernels and host tasks alike. They use it in the stream's order.
struct Score {
  int replay, right, wrong;
};
static Score *score;

// Element `i` is `ranks * (i + 1000 * replay) + offset`: one rank's values, or the sum of several ranks'.
struct Pattern {
  int *values, count, ranks, offset;
  Score *score;

  __host__ __device__ int at(int i, int replay) const { return ranks * (i + 1000 * replay) + offset; }
};

__global__ void begin_replay(Score *score) { score->replay++; }

__global__ void fill_kernel(Pattern pattern) {
  int replay = pattern.score->replay;
  for (int i = threadIdx.x; i < pattern.count; i += blockDim.x) pattern.values[i] = pattern.at(i, replay);
}

__global__ void verify_kernel(Pattern pattern) {
  int replay = pattern.score->replay, wrong = 0;
  for (int i = threadIdx.x; i < pattern.count; i += blockDim.x) wrong |= pattern.values[i] != pattern.at(i, replay);
  wrong = __syncthreads_or(wrong);
  if (threadIdx.x == 0) ++(wrong ? pattern.score->wrong : pattern.score->right);
}

static int fill_task(void *data) {
  auto *pattern = static_cast<Pattern *>(data);
  for (int i = 0; i < pattern->count; i++) pattern->values[i] = pattern->at(i, score->replay);
  return 0;
}

static int verify_task(void *data) {
  auto *pattern = static_cast<Pattern *>(data);
  int wrong = 0;
  for (int i = 0; i < pattern->count; i++) wrong |= pattern->values[i] != pattern->at(i, score->replay);
  ++(wrong ? score->wrong : score->right);
  return 0;
}

enum Kind { OUR_DEVICE, PLAIN_DEVICE, OUR_HOST, PLAIN_HOST };

// Room for four arrays of LONG. Kernels work on device memory, and host tasks on host memory.
struct Memory {
  Kind kind;
  int *values;
  Pattern patterns[8];
  int pattern_count = 0;

  explicit Memory(Kind kind) : kind(kind) {
    size_t nbytes = 4 * LONG * sizeof(int);
    void *memory = kind == PLAIN_HOST ? calloc(nbytes, 1) : nullptr;
    if (kind == PLAIN_DEVICE) CUDA(cudaMalloc(&memory, nbytes));
    if (is_ours()) OK(sw_alloc(comm, nbytes, kind == OUR_HOST ? SW_HOST : SW_DEVICE, &memory));
    values = static_cast<int *>(memory);
  }

  ~Memory() {
    give_up();
    if (kind == PLAIN_DEVICE) CUDA(cudaFree(values));
    if (kind == PLAIN_HOST) free(values);
  }

  bool is_ours() const { return kind == OUR_DEVICE || kind == OUR_HOST; }

  // Leaves it to the graph, if it is from sw_alloc.
  void give_up() {
    if (!is_ours()) return;
    OK(sw_free(values));
    values = nullptr;
  }

  void queue(void (*kernel)(Pattern), sw_task_fn task, Pattern pattern) {
    if (kind == OUR_DEVICE || kind == PLAIN_DEVICE) {
      kernel<<<1, 256, 0, stream>>>(pattern);
      CUDA(cudaGetLastError());
    } else {
      EXPECT(pattern_count < 8);
      patterns[pattern_count] = pattern;
      OK(sw_host_task(comm, order, worker, task, &patterns[pattern_count++]));
    }
  }

  void fill(int *at, int count) { queue(fill_kernel, fill_task, {at, count, 1, rank, score}); }
  void verify(int *at, int count, int source) { queue(verify_kernel, verify_task, {at, count, 1, source, score}); }
  void verify_sum(int *at, int count) { queue(verify_kernel, verify_task, {at, count, 2, 1, score}); }
};

static void finish() {
  CUDA(cudaStreamSynchronize(stream));
  OK(sw_check(comm));
}

// After a prepare, for the same reason as `map_ahead`.
static void await_mappings() {
  cudaStreamCaptureStatus status;
  CUDA(cudaStreamIsCapturing(stream, &status));
  if (status == cudaStreamCaptureStatusNone) finish();
}

static void one_replay(const std::function<void()> &body) {
  begin_replay<<<1, 1, 0, stream>>>(score);
  CUDA(cudaGetLastError());
  body();
}

static cudaGraphExec_t capture(const std::function<void()> &body) {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  CUDA(cudaStreamBeginCapture(stream, mode));
  one_replay(body);
  CUDA(cudaStreamEndCapture(stream, &graph));
  CUDA(cudaGraphInstantiateWithFlags(&executable, graph, 0));
  CUDA(cudaGraphDestroy(graph));
  return executable;
}

// Each replay has to pass `checks` checks.
static void replay(cudaGraphExec_t executable, int checks) {
  *score = {};
  for (int i = 0; i < REPLAYS; i++) {
    CUDA(cudaGraphLaunch(executable, stream));
    // For the same reason as `map_ahead`: a pair writes to a buffer from the replay after the one that finds it mapped.
    if (getenv("ONE_REPLAY_AT_A_TIME")) finish();
  }
  finish();
  EXPECT(score->replay == REPLAYS && score->wrong == 0 && score->right == checks * REPLAYS);
  CUDA(cudaGraphExecDestroy(executable));
}

static void run_once(const std::function<void()> &body, int checks) {
  *score = {};
  one_replay(body);
  finish();
  EXPECT(score->wrong == 0 && score->right == checks);
}

static void with_every_memory(const std::function<void(Memory &, int)> &body) {
  for (Kind kind : {OUR_DEVICE, PLAIN_DEVICE, OUR_HOST, PLAIN_HOST}) {
    for (int count : {PARTITIONS, LONG}) {
      if (rank == 0) fprintf(stderr, "  memory %d, %d elements\n", kind, count);
      Memory memory(kind);
      if (kind == OUR_DEVICE) map_ahead(comm, memory.values);
      body(memory, count);
    }
  }
}

static void plain_messages(Memory &memory, int count) {
  int *out = memory.values, *in = out + LONG, *again = in + LONG;
  size_t nbytes = count * sizeof(int);
  sw_send_t send = {out, nbytes, peer, 1};
  sw_recv_t recv = {in, nbytes, peer, 1};
  sw_status_t status;
  auto body = [&] {
    memory.fill(out, count);
    OK(sw_exchange(comm, &send, 1, &recv, 1, order, &status));
    memory.verify(in, count, peer);
    if (rank == 0) OK(sw_send(comm, out, nbytes, peer, 2, order));
    OK(sw_recv(comm, again, nbytes, peer, 2, order, nullptr));
    if (rank == 1) OK(sw_send(comm, out, nbytes, peer, 2, order));
    memory.verify(again, count, peer);
    OK(sw_barrier(comm, order));
  };
  run_once(body, 2);
  cudaGraphExec_t executable = capture(body);
  EXPECT(status.source == peer && status.nbytes == nbytes && status.path.kind == SW_PATH_REPLAYED);
  memory.give_up();
  replay(executable, 2);
}

static void persistent_requests(Memory &memory, int count) {
  int *out = memory.values, *in = out + LONG;
  sw_persistent_t *pair[2];
  OK(sw_recv_init(comm, in, count * sizeof(int), peer, 3, &pair[0]));
  OK(sw_send_init(comm, out, count * sizeof(int), peer, 3, &pair[1]));
  auto body = [&] {
    memory.fill(out, count);
    OK(sw_start_all(pair, 2, order));
    OK(sw_persistent_wait_all(pair, 2, order));
    memory.verify(in, count, peer);
  };
  cudaGraphExec_t executable = capture(body);
  run_once(body, 1);
  for (sw_persistent_t *&request : pair) OK(sw_persistent_free(&request));
  memory.give_up();
  replay(executable, 1);
}

static void partitions_on_the_stream(Memory &memory, int count) {
  int *out = memory.values, *in = out + LONG;
  size_t rest[] = {7, 5, 6};
  sw_persistent_t *pair[2];
  OK(sw_precv_init(comm, in, count * sizeof(int), 2, peer, 4, &pair[0]));
  OK(sw_psend_init(comm, out, count * sizeof(int), PARTITIONS, peer, 4, &pair[1]));
  auto body = [&] {
    OK(sw_start_all(pair, 2, order));
    OK(sw_prepare(pair[1], order));
    await_mappings();
    memory.fill(out, count);
    OK(sw_pready_range(pair[1], 0, 3, order));
    OK(sw_parrived(pair[0], 0, order, nullptr));
    memory.verify(in, count / 2, peer);
    OK(sw_pready(pair[1], 4, order));
    OK(sw_pready_list(pair[1], rest, 3, order));
    OK(sw_persistent_wait_all(pair, 2, order));
    memory.verify(in, count, peer);
  };
  run_once(body, 2);
  replay(capture(body), 2);
  for (sw_persistent_t *&request : pair) OK(sw_persistent_free(&request));
}

__global__ void mark(sw_device_handle handle) { sw_pready_block(handle, blockIdx.x); }

__global__ void await_and_verify(sw_device_handle handle, Pattern pattern) {
  int wrong = 0, replay = pattern.score->replay;
  for (unsigned i = 0; i < sw_partitions(handle); i++) wrong |= sw_pwait_block(handle, i) != 0;
  for (int i = threadIdx.x; i < pattern.count; i += blockDim.x) wrong |= pattern.values[i] != pattern.at(i, replay);
  wrong = __syncthreads_or(wrong);
  if (threadIdx.x == 0) ++(wrong ? pattern.score->wrong : pattern.score->right);
}

static void partitions_in_kernels() {
  Memory memory(PLAIN_DEVICE);
  int *out = memory.values, *in = out + LONG;
  sw_persistent_t *pair[2];
  sw_device_handle handles[2];
  OK(sw_precv_init(comm, in, LONG * sizeof(int), 2, peer, 5, &pair[0]));
  OK(sw_psend_init(comm, out, LONG * sizeof(int), PARTITIONS, peer, 5, &pair[1]));
  for (int i = 0; i < 2; i++) OK(sw_persistent_device_handle(pair[i], &handles[i]));
  auto body = [&] {
    OK(sw_start_all(pair, 2, order));
    OK(sw_prepare_all(pair, 2, order));
    await_mappings();
    memory.fill(out, LONG);
    mark<<<PARTITIONS, 128, 0, stream>>>(handles[1]);
    await_and_verify<<<1, 256, 0, stream>>>(handles[0], {in, LONG, 1, peer, score});
    CUDA(cudaGetLastError());
    OK(sw_persistent_wait_all(pair, 2, order));
  };
  run_once(body, 1);
  replay(capture(body), 1);
  for (sw_persistent_t *&request : pair) OK(sw_persistent_free(&request));
}

static void collectives(Memory &memory, int count) {
  int *sum = memory.values, *own = sum + LONG, *all = own + LONG;
  auto body = [&] {
    memory.pattern_count = 0;
    memory.fill(sum, count);
    OK(sw_allreduce(comm, sum, count, SW_INT32, SW_SUM, order));
    memory.verify_sum(sum, count);
    memory.fill(own, count);
    OK(sw_allgather(comm, own, count * sizeof(int), all, order));
    for (int source : {0, 1}) memory.verify(all + source * count, count, source);
    OK(sw_broadcast(comm, own, count * sizeof(int), 1, order));
    memory.verify(own, count, 1);
  };
  run_once(body, 4);
  cudaGraphExec_t executable = capture(body);
  memory.give_up();
  replay(executable, 4);
}

// The library keeps memory from one allreduce to the next, and must not keep the stream with it.
static void allreduce_on_passing_streams() {
  Memory memory(PLAIN_DEVICE);
  for (int i = 0; i < 3; i++) {
    CUDA(cudaStreamDestroy(stream));
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    order = sw_cuda_stream(stream);
    auto body = [&] {
      memory.fill(memory.values, 8);
      OK(sw_allreduce(comm, memory.values, 8, SW_INT32, SW_SUM, order));
      memory.verify_sum(memory.values, 8);
    };
    run_once(body, 1);
  }
}

static int count_replay(void *runs) {
  ++(++*static_cast<int *>(runs) == score->replay ? score->right : score->wrong);
  return 0;
}

static void host_task() {
  sw_stream_t passing;
  int runs = 0;
  OK(sw_cpu_stream_create(&passing));
  cudaGraphExec_t executable = capture([&] { OK(sw_host_task(comm, order, passing, count_replay, &runs)); });
  OK(sw_cpu_stream_destroy(&passing));
  EXPECT(runs == 0);
  replay(executable, 1);
}

// Memory and requests are made and freed in the middle of the capture, which a refused call leaves whole.
static void set_up_in_a_capture() {
  for (auto each : {cudaStreamCaptureModeThreadLocal, cudaStreamCaptureModeRelaxed, cudaStreamCaptureModeGlobal}) {
    mode = each;
    cudaGraphExec_t executable = capture([&] {
      Memory memory(OUR_DEVICE);
      int *out = memory.values, *in = out + LONG, *untouched = in + LONG;
      sw_persistent_t *pair[2];
      sw_request_t *refused;
      INVALID(sw_isend(comm, out, 4, peer, 6, order, &refused), "cannot be part of a graph");
      OK(sw_recv_init(comm, in, LONG * sizeof(int), peer, 6, &pair[0]));
      OK(sw_send_init(comm, out, LONG * sizeof(int), peer, 6, &pair[1]));
      memory.fill(out, LONG);
      OK(sw_start_all(pair, 2, order));
      OK(sw_persistent_wait_all(pair, 2, order));
      memory.verify(in, LONG, peer);
      memory.queue(verify_kernel, verify_task, {untouched, LONG, 0, 0, score});
      for (sw_persistent_t *&request : pair) OK(sw_persistent_free(&request));
    });
    replay(executable, 2);
  }
}

// Rank 0 replays a receive whose send never starts.
static void timeout() {
  Memory memory(OUR_DEVICE);
  sw_persistent_t *request;
  OK(rank == 0 ? sw_recv_init(comm, memory.values, 64, peer, 7, &request)
               : sw_send_init(comm, memory.values, 64, peer, 7, &request));
  OK(sw_match(request));
  if (rank == 0) {
    OK(sw_persistent_set_timeout(request, 0.5));
    cudaGraphExec_t executable = capture([&] {
      OK(sw_start(request, order));
      OK(sw_persistent_wait(request, order));
    });
    for (int i = 0; i < 3; i++) CUDA(cudaGraphLaunch(executable, stream));
    CUDA(cudaStreamSynchronize(stream));
    FAILS(sw_check(comm), SW_ERROR_TIMEOUT, "in time");
    CUDA(cudaGraphExecDestroy(executable));
  } else {
    sw_result_t result;
    for (int matched; (result = sw_try_match(request, &matched)) == SW_OK;) usleep(1000);
    EXPECT(result == SW_ERROR_ABORTED);
  }
  OK(sw_persistent_free(&request));
}

int main(int argc, char **argv) {
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);
  OK(sw_init("timeout=30", &comm));
  EXPECT(sw_size(comm) == 2 && sw_device(comm) >= 0);
  rank = sw_rank(comm);
  peer = 1 - rank;
  CUDA(cudaSetDevice(sw_device(comm)));
  CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  CUDA(cudaMallocHost(&score, sizeof *score));
  order = sw_cuda_stream(stream);
  OK(sw_cpu_stream_create(&worker));

  Cases run(comm, argc, argv);
  run("messages", [] { with_every_memory(plain_messages); });
  run("persistent", [] { with_every_memory(persistent_requests); });
  run("partitions", [] { with_every_memory(partitions_on_the_stream); });
  run("kernels", partitions_in_kernels);
  run("host_task", host_task);
  run("collectives", [] { with_every_memory(collectives); });
  run("streams", allreduce_on_passing_streams);
  run("setup", set_up_in_a_capture);
  run("timeout", timeout);

  OK(sw_cpu_stream_destroy(&worker));
  CUDA(cudaStreamDestroy(stream));
  OK(sw_close(comm));
  return 0;
}
