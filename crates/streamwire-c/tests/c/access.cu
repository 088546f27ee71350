// Two processes: regions, layouts and halos in device memory. Any arguments name the cases to run.

#include <unistd.h>

#include <functional>
#include <streamwire_region.cuh>

#include "cases.cuh"

#define CUDA(call) EXPECT((call) == cudaSuccess)

constexpr int ROUNDS = 8, SHORT = 1 << 10, LONG = 1 << 18, PIECES = 8;
enum { DATA, TAKEN, SIGNALS };

static sw_comm_t *comm;
static int rank, peer;
static cudaStream_t stream;
static sw_stream_t order;

// In pinned memory. Kernels use it in the stream's order.
struct Score {
  int round, right, wrong;
};
static Score *score;

// What `source` has at each index in a round, with the pieces in reverse order if they are `flipped`.
struct Pattern {
  int *values, count, source;
  bool flipped;

  __device__ int at(int i, int round) const {
    int piece = count / PIECES, index = flipped ? (PIECES - 1 - i / piece) * piece + i % piece : i;
    return 2 * (index + LONG * round) + source;
  }

  __device__ bool is_own(int) const { return true; }
};

// A block of a periodic array, with a halo of WIDTH. The blocks of the two ranks are one above the other.
constexpr int ROWS = 40, COLUMNS = 60, WIDTH = 2, TALL = ROWS + 2 * WIDTH, WIDE = COLUMNS + 2 * WIDTH;
struct Block {
  int *values, count, source;

  __device__ int at(int i, int round) const {
    int row = (source * ROWS + i / WIDE - WIDTH + 2 * ROWS) % (2 * ROWS);
    int column = (i % WIDE - WIDTH + COLUMNS) % COLUMNS;
    return (round * 2 * ROWS + row) * COLUMNS + column;
  }

  __device__ bool is_own(int i) const {
    return i / WIDE >= WIDTH && i / WIDE < TALL - WIDTH && i % WIDE >= WIDTH && i % WIDE < WIDE - WIDTH;
  }
};

__global__ void begin_round(Score *score) { score->round++; }

template <class Array>
__global__ void fill_kernel(Array array, Score *score) {
  int round = score->round;
  for (int i = threadIdx.x; i < array.count; i += blockDim.x) {
    if (array.is_own(i)) array.values[i] = array.at(i, round);
  }
}

template <class Array>
__device__ void judge(Array array, Score *score) {
  int round = score->round, wrong = 0;
  for (int i = threadIdx.x; i < array.count; i += blockDim.x) wrong |= array.values[i] != array.at(i, round);
  wrong = __syncthreads_or(wrong);
  if (threadIdx.x == 0) ++(wrong ? score->wrong : score->right);
}

template <class Array>
__global__ void verify_kernel(Array array, Score *score) {
  judge(array, score);
}

static void finish() {
  CUDA(cudaStreamSynchronize(stream));
  OK(sw_check(comm));
}

static void launched() {
  CUDA(cudaGetLastError());
  if (order.kind == SW_STREAM_THREAD) finish();
}

template <class Array>
static void fill(Array array) {
  fill_kernel<<<1, 256, 0, stream>>>(array, score);
  launched();
}

template <class Array>
static void verify(Array array) {
  verify_kernel<<<1, 256, 0, stream>>>(array, score);
  launched();
}

enum Way { THREAD, STREAM, GRAPH };

// Each round has to pass `checks` checks.
static void rounds(Way way, int checks, const std::function<void()> &body) {
  auto one_round = [&] {
    begin_round<<<1, 1, 0, stream>>>(score);
    launched();
    body();
  };
  int first = score->round;
  score->right = 0;
  order = way == THREAD ? SW_THREAD : sw_cuda_stream(stream);
  if (way == GRAPH) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    one_round();
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    for (int i = 0; i < ROUNDS; i++) CUDA(cudaGraphLaunch(executable, stream));
    finish();
    CUDA(cudaGraphExecDestroy(executable));
  } else {
    for (int i = 0; i < ROUNDS; i++) one_round();
    finish();
  }
  EXPECT(score->wrong == 0);
  EXPECT(score->round == first + ROUNDS && score->right == checks * ROUNDS);
}

// Three arrays of LONG. The first two are a region, which the peer has attached.
struct Shared {
  bool is_ours;
  int *in, *out, *got;
  sw_region_t *region;
  sw_remote_t *remote;

  explicit Shared(bool is_ours) : is_ours(is_ours) {
    void *memory;
    sw_key_t keys[2], key;
    if (is_ours) OK(sw_alloc(comm, 3 * LONG * sizeof(int), SW_DEVICE, &memory));
    else CUDA(cudaMalloc(&memory, 3 * LONG * sizeof(int)));
    in = static_cast<int *>(memory), out = in + LONG, got = out + LONG;
    CUDA(cudaMemsetAsync(memory, 0, 3 * LONG * sizeof(int), stream));
    OK(sw_register(comm, in, 2 * LONG * sizeof(int), SW_READ_WRITE, SIGNALS, sw_cuda_stream(stream), &region));
    OK(sw_region_key(region, &key));
    OK(sw_allgather(comm, &key, sizeof key, keys, SW_THREAD));
    OK(sw_attach(comm, &keys[peer], &remote));
    sw_remote_info_t info = {};
    info.struct_size = sizeof info;
    OK(sw_remote_info(remote, &info));
    EXPECT(info.owner == peer && info.memory == SW_DEVICE);
  }

  ~Shared() {
    OK(sw_barrier(comm, SW_THREAD));
    OK(sw_detach(&remote));
    // CUDA tells the peer only later that its graphs are destroyed.
    sw_result_t result;
    while ((result = sw_region_close(region)) == SW_ERROR_BUSY) usleep(1000);
    OK(result);
    OK(sw_region_free(&region));
    if (is_ours) OK(sw_free(in));
    else CUDA(cudaFree(in));
  }
};

// A rank puts its `out` into the peer's `in`, gets the peer's `out`, and says when it is done with both. With a layout
// that flips the pieces, the put has it at the far end and the get at the near one.
static void trade(const Shared &shared, int count, const sw_layout_t *flip) {
  size_t nbytes = count * sizeof(int), half = nbytes / 2;
  int last_piece = flip ? count - count / PIECES : 0;
  fill(Pattern{shared.out, count, rank, false});
  if (flip) {
    OK(sw_put(shared.remote, shared.out, nbytes, last_piece * sizeof(int), flip, order));
    OK(sw_flush(shared.remote, order));
    OK(sw_signal(shared.remote, DATA, order));
  } else {
    OK(sw_put(shared.remote, shared.out, half, 0, nullptr, order));
    OK(sw_put_signal(shared.remote, shared.out + count / 2, half, half, nullptr, DATA, order));
  }
  OK(sw_region_wait(shared.region, DATA, 1, peer, order));
  verify(Pattern{shared.in, count, peer, flip != nullptr});
  size_t selected = flip ? sw_select(flip) : nbytes;
  OK(sw_get(shared.remote, shared.got + last_piece, selected, LONG * sizeof(int), nullptr, order));
  OK(sw_signal(shared.remote, TAKEN, order));
  OK(sw_region_wait(shared.region, TAKEN, 1, SW_ANY, order));
  verify(Pattern{shared.got, count, peer, flip != nullptr});
}

static sw_layout_t *flipping(int count) {
  const size_t shape[] = {PIECES, size_t(count / PIECES)};
  const ptrdiff_t strides[] = {-count / PIECES, 1};
  sw_layout_t *layout;
  OK(sw_layout_strided(sizeof(int), 2, shape, strides, &layout));
  return layout;
}

static void accesses(Way way) {
  for (bool is_ours : {true, false}) {
    Shared shared(is_ours);
    for (int count : {SHORT, LONG}) {
      sw_layout_t *flip = flipping(count);
      rounds(way, 2, [&] { trade(shared, count, nullptr); });
      rounds(way, 2, [&] { trade(shared, count, flip); });
      OK(sw_layout_free(&flip));
    }
  }
}

// The middle of `trade`, in one kernel.
#define TRADE_KERNEL(form)                                                                                             \
  __global__ void trade_##form(sw_remote_handle remote, sw_region_handle region, const int *out, Pattern in, int *got, \
                               Score *score) {                                                                         \
    size_t nbytes = in.count * sizeof(int), half = nbytes / 2;                                                         \
    int failed = sw_put_##form(remote, out, half, 0);                                                                  \
    failed |= sw_put_signal_##form(remote, out + in.count / 2, half, half, DATA);                                      \
    failed |= sw_wait_signal_##form(region, DATA, 1);                                                                  \
    judge(in, score);                                                                                                  \
    failed |= sw_get_##form(remote, got, nbytes, LONG * sizeof(int));                                                  \
    failed |= sw_signal_##form(remote, TAKEN);                                                                         \
    failed |= sw_wait_signal_##form(region, TAKEN, 1);                                                                 \
    if (failed && threadIdx.x == 0) score->wrong++;                                                                    \
  }
TRADE_KERNEL(thread)
TRADE_KERNEL(warp)
TRADE_KERNEL(block)

static void in_kernels() {
  Shared shared(false);
  sw_remote_handle remote;
  sw_region_handle region;
  const char *engine;
  OK(sw_setting(comm, "engine", &engine));
  if (!strcmp(engine, "no-sm")) {
    INVALID(sw_remote_device_handle(shared.remote, &remote), "no-sm");
    INVALID(sw_region_device_handle(shared.region, &region), "no-sm");
    return;
  }
  OK(sw_remote_device_handle(shared.remote, &remote));
  OK(sw_region_device_handle(shared.region, &region));
  auto trade_in_kernel = [&](int threads) {
    auto *kernel = threads == 1 ? trade_thread : threads == 32 ? trade_warp : trade_block;
    fill(Pattern{shared.out, SHORT, rank, false});
    Pattern in = {shared.in, SHORT, peer, false};
    kernel<<<1, threads, 0, stream>>>(remote, region, shared.out, in, shared.got, score);
    verify(Pattern{shared.got, SHORT, peer, false});
  };
  for (int threads : {1, 32, 256}) rounds(STREAM, 2, [&] { trade_in_kernel(threads); });
  rounds(GRAPH, 2, [&] { trade_in_kernel(256); });
  // A kernel at one end, and calls at the other.
  for (Way way : {THREAD, STREAM, GRAPH}) {
    rounds(way, 2, [&] { rank == 0 ? trade_in_kernel(256) : trade(shared, SHORT, nullptr); });
  }
}

// A message with a layout at each end, and a copy that flips it back.
static void messages() {
  Shared shared(true);
  sw_layout_t *flip = flipping(LONG);
  size_t flipped = sw_select(flip), nbytes = LONG * sizeof(int), last_piece = LONG - LONG / PIECES;
  for (Way way : {THREAD, STREAM, GRAPH}) {
    rounds(way, 2, [&] {
      sw_send_t send = {shared.out + last_piece, flipped, peer, 0};
      sw_recv_t recv = {shared.in + last_piece, flipped, peer, 0};
      fill(Pattern{shared.out, LONG, rank, false});
      OK(sw_exchange(comm, &send, 1, &recv, 1, order, nullptr));
      verify(Pattern{shared.in, LONG, peer, false});
      OK(sw_copy(comm, shared.in, nbytes, shared.got + last_piece, flipped, order));
      verify(Pattern{shared.got, LONG, peer, true});
    });
  }
  INVALID(sw_copy(comm, shared.got, nbytes, shared.in, flipped, SW_THREAD), "before the start");
  OK(sw_layout_free(&flip));
}

// Above and below is the peer, and to either side the rank itself.
static void halo() {
  const size_t dims[] = {2, 1}, shape[] = {TALL, WIDE}, widths[] = {WIDTH, WIDTH};
  const int periodic[] = {1, 1};
  Block block = {nullptr, TALL * WIDE, rank};
  sw_grid_t *grid;
  sw_halo_t *plan;
  CUDA(cudaMalloc(&block.values, block.count * sizeof(int)));
  sw_field_t field = {block.values, sizeof(int), 2, shape, nullptr};
  OK(sw_grid(comm, 2, dims, periodic, &grid));
  OK(sw_halo(comm, &field, 1, grid, widths, SW_CORNERS, &plan));
  EXPECT(sw_halo_neighbours(plan) == 8);
  map_ahead(comm, block.values);
  for (Way way : {STREAM, GRAPH, THREAD}) {
    rounds(way, 1, [&] {
      fill(block);
      OK(sw_halo_start(plan, SW_ALL, order));
      OK(sw_halo_wait(plan, SW_ALL, order));
      verify(block);
    });
    rounds(way, 1, [&] {
      OK(sw_halo_start_recvs(plan, SW_ALL, order));
      fill(block);
      for (int i = 0; i < 8; i++) OK(sw_halo_start_sends(plan, i, order));
      for (int i = 0; i < 8; i++) OK(sw_halo_wait(plan, i, order));
      verify(block);
    });
  }
  OK(sw_halo_free(&plan));
  OK(sw_grid_free(&grid));
  OK(sw_barrier(comm, SW_THREAD));
  CUDA(cudaFree(block.values));
}

static void pool_memory() {
  void *pooled;
  sw_region_t *region;
  CUDA(cudaMallocAsync(&pooled, LONG, stream));
  finish();
  INVALID(sw_register(comm, pooled, LONG, SW_READ, 0, SW_THREAD, &region), "cudaMallocAsync");
  CUDA(cudaFreeAsync(pooled, stream));
  finish();
}

int main(int argc, char **argv) {
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);
  OK(sw_init("timeout=10", &comm));
  EXPECT(sw_size(comm) == 2 && sw_device(comm) >= 0);
  rank = sw_rank(comm);
  peer = 1 - rank;
  CUDA(cudaSetDevice(sw_device(comm)));
  CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  CUDA(cudaMallocHost(&score, sizeof *score));
  *score = {};

  Cases run(comm, argc, argv);
  run("thread", [] { accesses(THREAD); });
  run("stream", [] { accesses(STREAM); });
  run("graph", [] { accesses(GRAPH); });
  run("kernels", in_kernels);
  run("messages", messages);
  run("halo", halo);
  run("pool", pool_memory);

  CUDA(cudaStreamDestroy(stream));
  OK(sw_close(comm));
  return 0;
}
