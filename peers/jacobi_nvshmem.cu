// `streamwire bench jacobi` over NVSHMEM, with the same blocks, kernel, launches and first field.
//
//   nvcc -O2 -arch=native --fmad=false -ccbin mpicxx -rdc=true jacobi_nvshmem.cu -o jacobi_nvshmem
//        -lnvshmem_host -lnvshmem_device -lcuda
//   mpirun -n 4 ./jacobi_nvshmem [S|XxYxZ [ITERATIONS]]
//
// An exchange is one kernel, which puts every face and waits for the neighbours'. The host never waits inside the loop.
// It solves twice, on a stream and in a graph. Both checksums should be streamwire's.
#include "jacobi.cuh"
#include "nvshmem_job.cuh"

namespace {

// A face moves in pieces, each with a thread block and a signal of its own.
constexpr int kPieces = 8, kThreads = 512, kSignals = kFaces * kPieces;
// It is even, so a replay leaves the arrays in the roles that they had.
constexpr int kPerGraph = 50;

struct Halos {
  struct {
    int face, peer;
    size_t len, from, to;
  } each[kFaces];
};

// `rounds` counts in device memory, so that a graph can repeat the launch.
__global__ void exchange(const __grid_constant__ Halos halos, const double* outgoing, double* incoming,
                         uint64_t* signals, uint64_t* rounds) {
  const auto& halo = halos.each[blockIdx.y];
  const int ours = halo.face * kPieces + blockIdx.x, theirs = (halo.face ^ 1) * kPieces + blockIdx.x;
  const uint64_t round = rounds[ours] + 1;
  // Pieces start on 16 bytes, for the widest stores.
  const size_t most = (halo.len + 2 * kPieces - 1) / (2 * kPieces) * 2;
  const size_t first = min(blockIdx.x * most, halo.len), len = min(most, halo.len - first);
  nvshmemx_putmem_signal_block(incoming + halo.to + first, outgoing + halo.from + first, len * sizeof(double),
                               signals + theirs, round, NVSHMEM_SIGNAL_SET, halo.peer);
  __syncthreads();
  if (threadIdx.x > 0) return;
  rounds[ours] = round;
  nvshmem_signal_wait_until(signals + ours, NVSHMEM_CMP_GE, round);
}

// A block that is as long as any rank's on every axis, since the symmetric heap has one layout.
Box widest(const Grid& grid) {
  Box box{};
  for (int axis = 0; axis < 3; axis++) box.size[axis] = (grid.cells[axis] + grid.ranks[axis] - 1) / grid.ranks[axis];
  return box;
}

class Solver {
 public:
  Solver(const Grid& grid, int rank) : block_(grid.block(rank)), starts_(face_starts(widest(grid))) {
    for (int face = 0; face < kFaces; face++) {
      const int peer = grid.neighbour(rank, face);
      if (peer == MPI_PROC_NULL) continue;
      halos_.each[neighbours_++] = {face, peer, block_.layer(face).len(), starts_[face], starts_[face ^ 1]};
    }
    for (double*& field : fields_) field = device_zeros<double>(block_.len());
    for (double*& faces : incoming_) faces = symmetric_zeros<double>(starts_.back());
    release_on_failure(signals_, kSignals);
  }

  void use_a_graph() {
    graph_ = capture(stream_, [&] { queue(kPerGraph); });
  }

  void load() { load_block(block_, starts_, fields_[0], outgoing_, stream_); }

  // Every rank has finished the call before, so each call may start with the first of the arrays.
  void iterate(int iterations) {
    last_ = iterations % 2;
    for (; graph_ && iterations >= kPerGraph; iterations -= kPerGraph) check(cudaGraphLaunch(graph_, stream_));
    queue(iterations);
    finish(stream_);
  }

  std::vector<double> field() const { return read_block(block_, fields_[last_]); }

 private:
  // Faces arrive in two arrays in turn. A neighbour is at most one exchange ahead, so it never writes the one in use.
  void queue(int iterations) {
    for (int iteration = 0; iteration < iterations; iteration++) {
      const int turn = iteration % 2;
      if (neighbours_ > 0)
        exchange<<<dim3(kPieces, neighbours_), kThreads, 0, stream_>>>(halos_, outgoing_, incoming_[turn], signals_, rounds_);
      launch_sweep(block_, starts_, fields_[turn], incoming_[turn], fields_[1 - turn], outgoing_, stream_);
    }
  }

  const Box block_;
  const Starts starts_;
  const cudaStream_t stream_ = new_stream();
  double* const outgoing_ = symmetric_zeros<double>(starts_.back());
  uint64_t* const signals_ = symmetric_zeros<uint64_t>(kSignals);
  uint64_t* const rounds_ = device_zeros<uint64_t>(kSignals);
  double *fields_[2], *incoming_[2];
  Halos halos_{};
  int neighbours_ = 0, last_ = 0;
  cudaGraphExec_t graph_ = nullptr;
};

}  // namespace

int main(int argc, char** argv) {
  limit::start();
  const Problem problem(argc, argv);
  open_gpu();
  const Job job;
  const Grid grid(problem.cells, job.size);
  start_nvshmem(job);
  Solver solver(grid, job.rank);
  problem.solve(job, grid, "stream", solver);
  job.barrier();
  solver.use_a_graph();
  problem.solve(job, grid, "graph", solver);
  job.barrier();
  limit::release = nullptr;
  nvshmem_finalize();
}
