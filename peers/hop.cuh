// A rank's end of the GPU hop, in which a one-thread kernel runs before each send.
#pragma once

#include "gpu.cuh"
#include "hop.h"

__global__ void increment(Byte* data) { ++*data; }

struct GpuEnd {
  static constexpr int kTouches = 1;
  Byte *outgoing, *incoming;
  cudaStream_t stream;
  std::vector<Byte> copy{};

  void fill(Byte value, size_t bytes) const {
    check(cudaMemsetAsync(outgoing, value, bytes, stream));
    finish();
  }

  void touch() const { increment<<<1, 1, 0, stream>>>(outgoing); }
  void finish() const { ::finish(stream); }

  const Byte* arrived(size_t bytes) {
    copy.resize(bytes);
    check(cudaMemcpyAsync(copy.data(), incoming, bytes, cudaMemcpyDeviceToHost, stream));
    finish();
    return copy.data();
  }
};
