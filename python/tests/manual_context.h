// What the manual's C and CUDA fragments take for granted. test_manual.py puts each in the body of `fragment`.

#include <stdio.h>
#include <streamwire.h>
#include <streamwire_topo.h>

enum { rows = 4, columns = 6, blocks = 1, threads = 32, tag = 7, owner = 0, offset = 0 };
sw_comm_t *comm;
int rank, peer;
float x[8], edge[8], board[8], matrix[rows * columns], packed[rows], u[(rows + 2) * (columns + 2)];
const size_t nbytes = sizeof x, x_nbytes = sizeof x;
const char key[] = "swordfish";
const size_t key_nbytes = sizeof key;

#ifdef WITH_MPI
#include <streamwire_mpi.h>
MPI_Comm cart;
int left;
#endif

#ifdef __CUDACC__
#include <streamwire_region.cuh>
sw_region_t *region;
sw_remote_t *remote;
__global__ void compute(float *) {}
__device__ float compute() { return 1; }
__device__ void use(float) {}
#endif

#if defined __CUDACC__ || defined WITH_MPI
struct CUstream_st *stream;
#else
// Zeroed, which is SW_THREAD.
sw_stream_t stream;
#endif

void fragment(void);

// The fragments ignore their calls' results, so this looks for an error afterwards.
int main(void) {
  if (sw_init("device=none", &comm) == SW_OK) {
    sw_comm_t *job = comm;
    rank = sw_rank(job), peer = 1 - rank;
    fragment();
    sw_barrier(job, SW_THREAD);
    sw_check(job);
  }
  fputs(sw_last_error_message(), stderr);
  return *sw_last_error_message() != 0;
}
