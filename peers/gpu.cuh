// What the peers' CUDA programs need from the runtime: a GPU, checked calls, and waits that can be ended.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "limit.h"

inline void check(cudaError_t status) {
  if (status != cudaSuccess) fail(cudaGetErrorString(status));
}

// Some MPI libraries look for a CUDA context when they start, so this comes first, and asks the launcher for the rank.
inline void open_gpu() {
  int gpus, local_rank = 0;
  check(cudaGetDeviceCount(&gpus));
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"})
    if (const char* value = getenv(name)) local_rank = atoi(value);
  check(cudaSetDevice(local_rank % gpus));
  check(cudaFree(nullptr));
}

inline cudaStream_t new_stream() {
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

inline void finish(cudaStream_t stream) {
  check(cudaGetLastError());
  check(cudaStreamSynchronize(stream));
  limit::stop_if_ending();
}

template <class T>
T* device_zeros(size_t len) {
  T* array;
  check(cudaMalloc(&array, len * sizeof(T)));
  check(cudaMemset(array, 0, len * sizeof(T)));
  check(cudaDeviceSynchronize());
  return array;
}

// A graph of what `queue` puts on the stream.
template <class Queue>
cudaGraphExec_t capture(cudaStream_t stream, Queue queue) {
  cudaGraph_t graph;
  cudaGraphExec_t ready;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  queue();
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiateWithFlags(&ready, graph, 0));
  check(cudaGraphDestroy(graph));
  return ready;
}

// Names the counters in device memory that the program waits on. A failure raises them past any round.
inline void release_on_failure(uint64_t* counters, size_t len) {
  static struct {
    uint64_t *counters, *high;
    size_t bytes;
    cudaStream_t stream;
  } copy;
  copy = {counters, nullptr, len * sizeof(uint64_t), new_stream()};
  check(cudaMallocHost(&copy.high, copy.bytes));
  std::fill_n(copy.high, len, uint64_t(1) << 62);
  limit::release = [] { cudaMemcpyAsync(copy.counters, copy.high, copy.bytes, cudaMemcpyDefault, copy.stream); };
}
