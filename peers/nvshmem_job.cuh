// Starts NVSHMEM among the ranks of an MPI job, by a unique id, which works with any MPI.
#pragma once

#include <nvshmem.h>
#include <nvshmemx.h>

#include "gpu.cuh"
#include "mpi_job.h"

inline void start_nvshmem(const Job& job) {
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  if (job.rank == 0 && nvshmemx_get_uniqueid(&id)) fail("NVSHMEM gave no id");
  job.share(id);
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  nvshmemx_set_attr_uniqueid_args(job.rank, job.size, &id, &attributes);
  if (nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes)) fail("NVSHMEM did not start");
  // An error that it has dealt with is not the program's.
  cudaGetLastError();
}

// Every rank calls it, with the same length.
template <class T>
T* symmetric_zeros(size_t len) {
  void* array = nvshmem_malloc(len * sizeof(T));
  if (!array) fail("the symmetric heap is full");
  check(cudaMemset(array, 0, len * sizeof(T)));
  check(cudaDeviceSynchronize());
  Job::barrier();
  return static_cast<T*>(array);
}
