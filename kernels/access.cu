// Puts, gets and waits for signals, as operations of a stream. crates/streamwire/src/cuda/access.rs fills in these
// structures.
#include "launch.cuh"
#include "streamwire_region.cuh"
#include "walk.cuh"

using namespace sw_detail;

// The stream's clock, and what to store in it. Zero is nothing.
struct Stamp {
  u64* clock;
  u64 reached, finished;
};

struct Put {
  const char* from;
  char* to;
  u64 first, len;
  u64 far;
  Stamp stamp;
  u64* blocks_done;  // zero between launches, and null if nothing follows the copy
  Caution caution;   // with no fuse if there is no signal and no door
  u64* door;         // null if a CPU knows when the kernel runs
  u64 *counter, *mirror;
};

// One thread of each block, once the block has copied.
__device__ void conclude(const Put& put, bool failed) {
  fence(put.far);
  bool is_last = true;
  if (gridDim.x > 1) {
    const u64 before = atomicAdd(put.blocks_done, 1 + ((u64)failed << 32));
    is_last = (u32)before + 1 == gridDim.x, failed |= before >> 32 != 0;
    if (is_last) store(put.blocks_done, 0ull), fence(put.far);
  }
  if (is_last && !failed && put.counter) give_signal(put.counter, put.mirror);
  if (put.door) leave(put.door);
  if (is_last && failed && put.door) put.caution.blow(kStarved);
  if (is_last && put.stamp.finished) store(put.stamp.clock, put.stamp.finished);
}

struct LaidPut {
  Put put;
  sw_walk::Walks walks;
};

template <bool Laid>
__device__ void run(const Put& put, const sw_walk::Walks* given = nullptr) {
  __shared__ sw_walk::Walks walks;
  const bool leads = threadIdx.x == 0;
  if (Laid) walks.adopt(*given), __syncthreads();
  await_predecessor();
  // The last warp has the least to copy.
  const bool is_spoiled = threadIdx.x == 255 && blockIdx.x == gridDim.x - 1 && put.caution.fuse && !put.caution.is_sound();
  bool shut = false;
  if (put.door) shut = __syncthreads_or(leads && !enter(put.door));
  else admit_successor();

  if (Laid && !shut) {
    sw_walk::copy(walks, put.from, put.to, put.first, put.len, blockIdx.x, gridDim.x);
  } else if (!shut) {
    const u64 share = ((put.len + gridDim.x - 1) / gridDim.x + 4095) & ~4095ull, start = min(put.len, blockIdx.x * share);
    const char* from = put.from + put.first + start;
    char* to = put.to + put.first + start;
    const u64 skew = (u64)from ^ (u64)to, len = min(share, put.len - start);
    if (skew % 16 == 0) copy_words<uint4>(from, to, len, threadIdx.x, 256);
    else copy<Block>(from, to, len);
  }
  const bool failed = __syncthreads_or(is_spoiled) || shut;
  if (leads && put.blocks_done) conclude(put, failed);
}

extern "C" __global__ void __launch_bounds__(256, 6) sw_put(const __grid_constant__ Put put) { run<false>(put); }

extern "C" __global__ void __launch_bounds__(256, 4) sw_laid_put(const __grid_constant__ LaidPut laid) {
  run<true>(laid.put, &laid.walks);
}

struct Wait {
  Region region;
  u64 signal, take;
  Stamp stamp;
};

// One thread. Its trips to the host overlap the kernel before it.
extern "C" __global__ void sw_take_signal(const __grid_constant__ Wait wait) {
  const u64 gate = load(&wait.region.fuse->gate);
  Ticket ticket(wait.region, wait.signal, wait.take);
  await_predecessor();
  const auto parked = [&] { if (wait.stamp.reached) store(wait.stamp.clock, wait.stamp.reached); };
  if (gate & kFailed) parked(), ticket.give_up(kStarved);
  else ticket.await(parked);
  admit_successor();
  if (wait.stamp.finished) store(wait.stamp.clock, wait.stamp.finished);
}

struct Shut {
  u64* door;
  Fuse* fuse;
};

// One thread. It ends once no kernel is at the region's memory, or the CPU has stopped waiting for that.
extern "C" __global__ void sw_shut_door(const __grid_constant__ Shut shut) {
  await_predecessor();
  atomicOr_system(shut.door, 1ull);
  while (acquire(shut.door) != 1 && !load(&shut.fuse->gate)) __nanosleep(2000);
}
