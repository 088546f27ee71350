// The kernels engine. A launch runs a batch of independent moves; a move waits for a flag, copies, and raises
// a flag, or does some of that. crates/streamwire/src/cuda/kernels.rs fills in these structures, and
// crates/streamwire-proto/src/slot.rs has the rules for the flags.
//
// Every flag lives in pinned host memory, beside a gate that a CPU closes to fail the transfer. Reading it
// takes a microsecond, and reads of one address do not overlap, so:
//  - kernels also raise a mirror of the flag in device memory, and look at the host only now and then;
//  - one thread waits for each move, and passes its verdict to the move's other blocks.
// A mirror has no gate. A kernel therefore ignores mirrors if a failure may be ahead of it in its stream.
#include "launch.cuh"
#include "walk.cuh"

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr u64 kUp = 1ull << 62;
constexpr u64 kFailed = 0;  // a verdict; any other is the flag's value
constexpr i64 kPeerGone = 2;
constexpr u64 kDeviceLanding = 1;

// A mirror holds the slot's ticket above a code. For `done` the code is a target and a length.
constexpr int kTicketShift = 26;
constexpr int kTargetShift = 24;
constexpr u64 kSeeHost = 3ull << kTargetShift;
// For `ready` on a user's buffer the code is a lease, which the mover takes or the owner revokes.
constexpr u64 kTaken = 1;
constexpr u64 kRevoked = 2;
// Some forty microseconds between looks at the host: a look holds up a flag that rises meanwhile, so the first
// comes only when a busy peer's message is overdue.
constexpr int kMirrorPolls = 128;

enum Options : u32 {
  kTakesLease = 1,    // the wait is for a leased `ready`
  kGaveLease = 2,     // the wait is for `done`, and this stream has leased the buffer
  kDelivers = 4,      // the flag's value says what to copy
  kFar = 8,           // the data or its reader may be outside this GPU
  kPassesVerdict = 16 // a bulk launch does the copy
};

struct Scratch {
  u64 verdict_of;  // a launch's number, doubled, plus one if the move failed
  u64 verdict;
  u32 blocks_done;
  u32 moves_done;
};

struct Move {
  u64* flag;  // to wait for, or if `awaited` is zero only for its gate
  u64* flag_mirror;
  u64 awaited;
  u64 ticket;  // shifted
  u64* busy;   // set while this end may touch the other's own buffer
  const char* from;
  const char* from_host_landing;
  char* to;
  u64 len;
  u64* raise;
  u64* raise_mirror;
  u64 raised;  // or for a delivery, which raises nothing: where in the message its bytes begin
  u64 raised_mirror;
  Scratch* scratch;
  u32 blocks;  // zero for a bare raise, which a spare thread does
  u32 options;
};

struct Launch {
  u64* clock;  // the stream's, in host memory
  u64 reached;
  u64 finished;  // zero unless this launch ends its call
  u64* failure_seen;
  u64 number;
  Scratch* scratch;
  u32 moves;
  u32 moves_with_blocks;
  u32 wary;  // a wait that no kernel watched is ahead in the stream
  u32 unused;
};

template <int N>
struct Batch {
  Launch launch;
  Move moves[N];
};

// Goes with a move whose memory is not all contiguous. Its addresses are then those of the whole message.
struct Lay {
  sw_walk::Walks walks;
  u64 first;
};

template <int N>
struct LaidBatch : Batch<N> {
  Lay lays[N];
};

__device__ u64 load(const u64* word) { return *(const volatile u64*)word; }
__device__ void store(u64* word, u64 value) { *(volatile u64*)word = value; }

// Unlike a fence, these do not wait for the thread's earlier writes.
__device__ u64 acquire(const u64* word) {
  u64 value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}
__device__ bool acquire_by_swap(u64* word, u64 from, u64 to) {
  u64 old;
  asm volatile("atom.acquire.sys.cas.b64 %0, [%1], %2, %3;" : "=l"(old) : "l"(word), "l"(from), "l"(to) : "memory");
  return old == from;
}

__device__ void fence(bool far) {
  if (far) asm volatile("fence.acq_rel.sys;" ::: "memory");
  else asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

// This need not await the predecessor: no kernel admits its successor before it has stored a failure.
__device__ bool is_wary(const Launch& launch) { return launch.wary | (load(launch.failure_seen) != 0); }
__device__ i64 gate(const Move& move) { return (i64)load(move.flag + 1); }
__device__ bool is_current(const Move& move, u64 mirror) { return (mirror ^ move.ticket) >> kTicketShift == 0; }

// The flag's value if its mirror is up, and otherwise zero.
__device__ u64 poll_mirror(const Move& move) {
  for (int poll = 0; poll < kMirrorPolls; poll++) {
    if (move.options & kTakesLease) {
      if (acquire_by_swap(move.flag_mirror, move.ticket, move.ticket | kTaken)) return kUp;
    } else if (const u64 mirror = acquire(move.flag_mirror); is_current(move, mirror)) {
      const u64 code = mirror ^ move.ticket;
      return code == kSeeHost ? 0 : kUp | code >> kTargetShift << 56 | (code & ((1 << kTargetShift) - 1));
    }
  }
  return 0;
}

// Holds the stream until this rank's CPU has failed what is queued behind, and no copy can touch the buffer.
__device__ void give_up(const Launch& launch, const Move& move) {
  if (move.busy) store(move.busy, 0);
  while (gate(move) < 0) __nanosleep(2000);
  store(launch.failure_seen, 1);
  fence(false);
  if (move.options & kGaveLease) {
    u64* lease = move.flag_mirror - 1;
    if (atomicMax_system(lease, move.ticket | kRevoked) == (move.ticket | kTaken)) {
      while (!is_current(move, load(move.flag_mirror)) && gate(move) != kPeerGone) __nanosleep(2000);
    }
  }
}

__device__ u64 await_flag(const Launch& launch, const Move& move, bool wary) {
  for (bool parked = false;; parked = true) {
    if (const u64 value = move.flag_mirror && !wary ? poll_mirror(move) : 0) return value;
    if (!parked) {
      store(launch.clock, launch.reached);
      if (move.busy) {
        store(move.busy, 1);
        __threadfence_system();
      }
    }
    u64 value, closed;
    asm volatile("ld.volatile.v2.u64 {%0, %1}, [%2];" : "=l"(value), "=l"(closed) : "l"(move.flag) : "memory");
    if (closed) {
      give_up(launch, move);
      return kFailed;
    }
    if (value >= move.awaited) {
      fence(true);
      return value;
    }
  }
}

__device__ void pass_verdict(const Launch& launch, const Move& move, u64 verdict) {
  if (move.options & kDelivers) store(&move.scratch->verdict, verdict);
  fence(false);
  store(&move.scratch->verdict_of, 2 * launch.number + (verdict == kFailed));
}

__device__ u64 verdict_from(const Move& move, u64 verdict_of) {
  if (verdict_of & 1) return kFailed;
  return move.options & kDelivers ? load(&move.scratch->verdict) : kUp;
}

// A lease that the first block has taken says the same as its verdict, and sooner.
__device__ u64 await_verdict(const Launch& launch, const Move& move) {
  for (;;) {
    if (move.options & kTakesLease) {
      for (int poll = 0; poll < 8; poll++)
        if (acquire(move.flag_mirror) == (move.ticket | kTaken)) return kUp;
    }
    const u64 verdict_of = acquire(&move.scratch->verdict_of);
    if (verdict_of / 2 == launch.number) return verdict_from(move, verdict_of);
  }
}

template <class Word, int Unroll>
__device__ void copy_words(const char* from, char* to, u64 len, u32 block, u32 blocks) {
  const u64 head = min(len, -(u64)to % sizeof(Word)), words = (len - head) / sizeof(Word);
  const Word* source = (const Word*)(from + head);
  Word* destination = (Word*)(to + head);
  const u64 tile = Unroll * blockDim.x;
  for (u64 first = block * tile + threadIdx.x; first < words; first += blocks * tile) {
    Word held[Unroll];
#pragma unroll
    for (int i = 0; i < Unroll; i++)
      if (first + i * blockDim.x < words) held[i] = __ldcg(source + first + i * blockDim.x);
#pragma unroll
    for (int i = 0; i < Unroll; i++)
      if (first + i * blockDim.x < words) destination[first + i * blockDim.x] = held[i];
  }
  const u64 body = words * sizeof(Word);
  if (block == 0 && threadIdx.x < len - body) {
    const u64 byte = threadIdx.x < head ? threadIdx.x : body + threadIdx.x;
    to[byte] = __ldcg(from + byte);
  }
}

__device__ u64 target(u64 verdict) { return verdict >> 56 & 3; }

__device__ u64 length(const Move& move, u64 verdict) {
  if (verdict == kFailed) return 0;
  if (!(move.options & kDelivers)) return move.len;
  if (verdict < kUp) return move.len;  // a chunk that is not the message's last
  const u64 whole = verdict & ((1ull << 56) - 1);
  return target(verdict) && whole > move.raised ? min(move.len, whole - move.raised) : 0;
}

__device__ sw_walk::Walks& walks() {
  __shared__ sw_walk::Walks both;
  return both;
}

template <int Unroll>
__device__ void copy(const Move& move, const Lay* lay, u64 verdict, u32 block) {
  const u64 len = length(move, verdict);
  if (len == 0) return;
  const bool from_host = move.options & kDelivers && target(verdict) != kDeviceLanding;
  const char* from = from_host ? move.from_host_landing : move.from;
  if (lay && (lay->walks.ends[0].grain | lay->walks.ends[1].grain)) return sw_walk::copy(walks(), from, move.to, lay->first, len, block, move.blocks);
  const u64 skew = (u64)from ^ (u64)move.to;
  if (skew % 16 == 0) copy_words<uint4, Unroll>(from, move.to, len, block, move.blocks);
  else if (skew % 4 == 0) copy_words<u32, Unroll>(from, move.to, len, block, move.blocks);
  else copy_words<unsigned char, Unroll>(from, move.to, len, block, move.blocks);
}

// A move that did not wait has yet to look at its gate.
__device__ void raise(const Move& move, bool wary) {
  if (!move.raise || (wary && gate(move) != 0)) return;
  if (move.raise_mirror) atomicMax_system(move.raise_mirror, move.raised_mirror);
  store(move.raise, move.raised);
}

__device__ bool is_last(u32* count, u32 of, bool far) {
  if (of <= 1) return true;
  if (atomicInc(count, of - 1) != of - 1) return false;
  fence(far);
  return true;
}

// One thread of each block, once the block has copied.
__device__ void conclude(const Launch& launch, const Move& move, u64 verdict, bool wary) {
  const bool far = move.options & kFar;
  if (move.blocks > 1 || length(move, verdict) > 0 || launch.moves_with_blocks > 1) fence(far);
  if (!is_last(&move.scratch->blocks_done, move.blocks, far)) return;
  if (verdict != kFailed) raise(move, wary);
  if (!launch.finished) return;
  if (launch.moves_with_blocks > 1) fence(far);
  if (is_last(&launch.scratch->moves_done, launch.moves_with_blocks, far)) store(launch.clock, launch.finished);
}

template <int N>
__device__ void run(const Batch<N>& batch, const Lay* lays = nullptr) {
  const Launch& launch = batch.launch;
  u32 index = 0, block = blockIdx.x;
  while (index < launch.moves && block >= batch.moves[index].blocks) block -= batch.moves[index++].blocks;
  const bool wary = threadIdx.x < 64 && is_wary(launch);
  if (lays && index < launch.moves) walks().adopt(lays[index].walks), __syncthreads();
  await_predecessor();

  // The second warp, so that a raise never queues behind the first warp's wait.
  if (const u32 bare = threadIdx.x - 32; blockIdx.x == 0 && bare < launch.moves && !batch.moves[bare].blocks)
    raise(batch.moves[bare], wary);
  if (index == launch.moves) {
    __syncthreads();
    if (threadIdx.x == 0 && launch.finished) store(launch.clock, launch.finished);
    return;
  }

  const Move& move = batch.moves[index];
  __shared__ u64 shared_verdict;
  u64 verdict = kUp;
  if (move.awaited) {
    if (threadIdx.x == 0) shared_verdict = block == 0 ? await_flag(launch, move, wary) : await_verdict(launch, move);
    __syncthreads();
    verdict = shared_verdict;
    if (threadIdx.x == 0 && block == 0 && (move.blocks > 1 || move.options & kPassesVerdict))
      pass_verdict(launch, move, verdict);
  }
  // Not sooner: a successor's blocks would fill the GPU while this one is parked.
  admit_successor();
  copy<4>(move, lays ? lays + index : nullptr, verdict, block);
  __syncthreads();
  if (threadIdx.x == 32) conclude(launch, move, verdict, wary && !move.awaited);
}

// A launch costs more with larger arguments, so single calls have small batches of their own.
extern "C" __global__ void __launch_bounds__(256, 4) sw_one_move(const __grid_constant__ Batch<1> batch) {
  run(batch);
}

extern "C" __global__ void __launch_bounds__(256, 4) sw_two_moves(const __grid_constant__ Batch<2> batch) {
  run(batch);
}

extern "C" __global__ void __launch_bounds__(256, 4) sw_many_moves(const __grid_constant__ Batch<32> batch) {
  run(batch);
}

extern "C" __global__ void __launch_bounds__(256, 4) sw_laid_moves(const __grid_constant__ LaidBatch<8> batch) {
  run(batch, batch.lays);
}

// One long copy, on the whole GPU. It never parks: the launch before it has done the waiting.
__device__ void run_bulk(const Batch<1>& batch, const Lay* lay) {
  const Move& move = batch.moves[0];
  const bool wary = !move.awaited && threadIdx.x == 0 && is_wary(batch.launch);
  if (lay) walks().adopt(lay->walks), __syncthreads();
  await_predecessor();
  // Through L1, so that only an SM's first block pays a trip to memory for it.
  const u64 verdict = move.awaited ? verdict_from(move, __ldca(&move.scratch->verdict_of)) : kUp;
  copy<8>(move, lay, verdict, blockIdx.x);
  __syncthreads();
  if (threadIdx.x == 0) conclude(batch.launch, move, verdict, wary);
}

extern "C" __global__ void __launch_bounds__(512, 2) sw_bulk_move(const __grid_constant__ Batch<1> batch) {
  run_bulk(batch, nullptr);
}

extern "C" __global__ void __launch_bounds__(512, 2) sw_laid_bulk_move(const __grid_constant__ LaidBatch<1> batch) {
  run_bulk(batch, batch.lays);
}
