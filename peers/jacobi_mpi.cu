// `streamwire bench jacobi` over CUDA-aware MPI, with the same blocks, kernel, launches and first field.
//
//   nvcc -O2 -arch=native --fmad=false -ccbin mpicxx jacobi_mpi.cu -o jacobi_mpi
//   mpirun -n 4 ./jacobi_mpi [S|XxYxZ [ITERATIONS]]
//
// It solves twice, with nonblocking calls and with persistent requests. Both checksums should be streamwire's.
#include "jacobi.cuh"

namespace {

class Solver {
 public:
  Solver(const Grid& grid, int rank, bool persistent) : block_(grid.block(rank)), persistent_(persistent) {
    for (int face = 0; face < kFaces; face++) {
      const int peer = grid.neighbour(rank, face);
      if (peer != MPI_PROC_NULL) halos_.push_back({face, peer, int(block_.layer(face).len())});
    }
    requests_.resize(2 * halos_.size());
    if (persistent_) post(MPI_Recv_init, MPI_Send_init);
  }

  Solver(const Solver&) = delete;

  ~Solver() {
    if (persistent_)
      for (MPI_Request& request : requests_) MPI_Request_free(&request);
    for (double* array : {field_, next_, incoming_, outgoing_}) check(cudaFree(array));
    check(cudaStreamDestroy(stream_));
  }

  void load() { load_block(block_, starts_, field_, outgoing_, stream_); }

  void iterate(int iterations) {
    for (int iteration = 0; iteration < iterations; iteration++) {
      // The last sweep writes the faces to send, and reads those that are about to be received.
      check(cudaStreamSynchronize(stream_));
      exchange();
      launch_sweep(block_, starts_, field_, incoming_, next_, outgoing_, stream_);
      std::swap(field_, next_);
    }
    finish(stream_);
  }

  std::vector<double> field() const { return read_block(block_, field_); }

 private:
  struct Halo {
    int face, peer, len;
  };

  // The tag is the sender's face, which is opposite the receiver's.
  template <class Receive, class Send>
  void post(Receive receive, Send send) {
    MPI_Request* request = requests_.data();
    for (const auto& [face, peer, len] : halos_)
      receive(incoming_ + starts_[face], len, MPI_DOUBLE, peer, face ^ 1, MPI_COMM_WORLD, request++);
    for (const auto& [face, peer, len] : halos_)
      send(outgoing_ + starts_[face], len, MPI_DOUBLE, peer, face, MPI_COMM_WORLD, request++);
  }

  void exchange() {
    if (requests_.empty()) return;
    if (persistent_) MPI_Startall(int(requests_.size()), requests_.data());
    else post(MPI_Irecv, MPI_Isend);
    MPI_Waitall(int(requests_.size()), requests_.data(), MPI_STATUSES_IGNORE);
  }

  const Box block_;
  const bool persistent_;
  const Starts starts_ = face_starts(block_);
  const cudaStream_t stream_ = new_stream();
  double *field_ = device_zeros<double>(block_.len()), *next_ = device_zeros<double>(block_.len());
  double *incoming_ = device_zeros<double>(starts_.back()), *outgoing_ = device_zeros<double>(starts_.back());
  std::vector<Halo> halos_;
  std::vector<MPI_Request> requests_;
};

}  // namespace

int main(int argc, char** argv) {
  limit::start();
  const Problem problem(argc, argv);
  open_gpu();
  const Job job;
  const Grid grid(problem.cells, job.size);
  for (const bool persistent : {false, true}) {
    Solver solver(grid, job.rank, persistent);
    problem.solve(job, grid, persistent ? "persistent" : "nonblocking", solver);
  }
}
