// The library's own part in the rounds of persistent requests on device memory. A task is some acts for one
// end. crates/streamwire/src/cuda/rounds.rs fills in these structures, and the device header has the protocol.
#include "launch.cuh"
#include "streamwire_device.cuh"
#include "walk.cuh"

using namespace sw_detail;

// In the order in which they are done. A long copy is a launch of its own, between two that do the rest.
enum Acts : u32 {
  kStart = 1,
  kPrepare = 2,
  kEnter = 4,  // a sender's partitions set out, or a receiver waits for its own and claims them
  kCopy = 8,
  kLeave = 16,  // a sender announces them, or a receiver gives up its claims
  kClose = 32,  // the round ends
  kTest = 64,   // does nothing but answer whether the other acts would pass without waiting
  kPeek = 128   // a long copy of a whole message that has landed already, ahead of the wait for others
};

struct Task {
  sw_device_handle handle;
  u32 acts, first, last;
  u32 blocks;  // outside a long copy, more than one only for a request that has no partitions
};

struct Launch {
  u64* clock;  // the stream's, in host memory. A graph has none.
  u64 reached, finished;  // zero unless this launch stores them
  u64 tasks;
};

template <int N>
struct Batch {
  Launch launch;
  Task tasks[N];
};

// A wait in a graph leaves this as its mark, in every replay. Any other leaves a number of its own.
constexpr u64 kInAGraph = 1;
// What a warp copies before it looks for more.
constexpr u64 kTile = 8 << 10;

// A flag of a handle: its buffer is not contiguous. The walk of each end comes just before its state.
constexpr u32 kLaid = 64;

// Copies positions out of such a buffer or into it, as one of `blocks`. `other` is the state of a receiver that is
// written to directly.
__device__ __noinline__ void copy_laid(const Task& task, State* other, const char* from, char* to, u64 first, u64 len,
                                       u32 block, u32 blocks) {
  __shared__ sw_walk::Walks walks;
  const End end(task.handle);
  const auto walk = [](State* state) { return state ? (const sw_walk::Walk*)state - 1 : nullptr; };
  __syncthreads();
  if (end.flags & kSends) walks.fetch(walk(end.state), walk(other));
  else walks.fetch(nullptr, walk(end.state));
  __syncthreads();
  sw_walk::copy(walks, from, to, first, len, block, blocks);
}

__device__ void send_laid(const Task& task, u64 door, Link& link, u64 first, u64 len, u32 block, u32 blocks) {
  const End end(task.handle);
  char* to = destination(end, door, link);
  copy_laid(task, (door & kWay) == kDirect ? link.state : nullptr, end.data, to, first, len, block, blocks);
}

// The host hears of a way only when it changes, since a write over the bus holds up the next kernel.
__device__ void note_way(const End& end, u64 told, u64 way) {
  if (told == way) return;
  store(&end.state->told, way);
  store(&end.desk->way, way);
  if (way != kRelay) set_token(&end.desk->handed_over, true);
}

__device__ void hand_over(const End& end, State* receiver, u64 round) {
  store(&end.state->handed_over_at, round);
  store(&receiver->handed_over_at, round);
  set_token(&end.desk->handed_over, true);
}

// Says whether the round may begin.
__device__ bool check_start(const End& end, u64 door) {
  if (door & kWay) refuse(end, kActive, 0);
  return !(door & (kWay | kShut));
}

// Returns what it has added to the door.
__device__ u64 start_send(const End& end) {
  State* state = end.state;
  const u64 door = load(&state->door), round = load(&state->round) + 1;
  bool handed_over = load(&state->handed_over_at);
  const bool has_buffer = load(&state->link.buffer);
  const u64 stage = acquire(&state->stage);
  if (!check_start(end, door)) return kShut;
  // A receiver that has told its stage goes on doing so.
  if (State* receiver = !handed_over && stage ? find_peer(end) : nullptr) {
    hand_over(end, receiver, round);
    handed_over = true;
  }
  const u64 way = !handed_over ? kRelay : has_buffer && stage == 2 * round - 1 ? kDirect : kLanding;
  const u64 opened = way | (round & 1 ? kOdd : 0);
  store(&state->round, round);
  set_bits(&state->door, opened);
  if (way == kRelay) set_token(&end.desk->begun, true);
  return opened;
}

// Only the gate says whether a send is behind a failure. That is a trip over the bus, so it is read only after a
// kernel has given up, or after a wait that no kernel has watched.
struct Suspicion {
  u64 failure_seen, unwatched, survived, told;

  __device__ explicit Suspicion(const End& end) : failure_seen(load(end.failure_seen)), unwatched(load(end.unwatched)) {
    const ulonglong2 both = load_two(&end.state->told);
    told = both.x, survived = both.y;
  }

  __device__ bool is_raised(const End& end) const { return failure_seen | (end.flags & kWary) | (unwatched ^ survived); }

  // Returns what it has added to the door.
  __device__ u64 settle(const End& end) const {
    if (!is_raised(end)) return 0;
    if (load(&end.desk->gate)) return refuse(end, kStarved, 0), kShut;
    if (unwatched != kInAGraph) store(&end.state->unwatched, unwatched);
    return 0;
  }
};

// One of the blocks that share the copy of a whole buffer. The first does the waiting.
struct Share {
  const End& end;
  u32 block, blocks;
  u64 offset, len;

  __device__ Share(const End& end, const Task& task, u32 block) : end(end), block(block), blocks(task.blocks) {
    const u64 whole = task.acts & kCopy ? (task.last - task.first) * end.size : 0;
    const u64 each = blocks == 1 ? whole : End::padded((whole + blocks - 1) / blocks), before = min(whole, block * each);
    offset = task.first * end.size + before, len = min(each, whole - before);
  }

  __device__ bool leads() const { return block == 0 && threadIdx.x == 0; }

  // Gives the leader's value to every thread of every block.
  __device__ u64 agree(u64 verdict) const {
    if (blocks > 1 && leads()) store(&end.state->verdict, verdict << 1 | 1);
    if (block > 0 && threadIdx.x == 0) {
      while (!(verdict = acquire(&end.state->verdict))) {}
      verdict >>= 1;
    }
    return Block::share(verdict);
  }

  // Whether all other blocks have copied. Every block that has agreed asks once.
  __device__ bool is_last() const {
    __syncthreads();
    if (blocks == 1) return true;
    bool last = false;
    if (threadIdx.x == 0) {
      fence(end.flags & kFar);
      if ((last = atomicInc(&end.state->blocks_copied, blocks - 1) == blocks - 1)) store(&end.state->verdict, 0ull);
    }
    return __syncthreads_or(last);
  }
};

__device__ bool is_cleared(const End& end, u64 round) { return acquire(&end.state->stage) + 1 >= 2 * round; }

__device__ void prepare(const End& end) {
  State* state = end.state;
  const u64 door = load(&state->door), round = load(&state->round);
  const bool relayed = (door & kWay) == kRelay;
  if (relayed) set_token(&end.desk->asked, true);
  if (!await(end, [&] { return relayed ? is_up(&end.desk->opened) : is_cleared(end, round); })) return;
  if (relayed) set_token(&end.desk->opened, false);

  // The way can change only while no partition has set out.
  State* receiver = find_peer(end);
  if (!receiver) return;
  const u64 untouched = (round - 1) * end.count << 32 | (door & (kWay | kOdd));
  const u64 way = load(&state->link.buffer) ? kDirect : kLanding;
  if (atomicCAS_system(&state->door, untouched, (untouched & ~kWay) | way) == untouched && relayed) {
    raise_to(&state->stage, 2 * round - 1);
    hand_over(end, receiver, round);
  }
}

// The landing of the next round is free once the receiver has finished the last.
__device__ bool is_sent(const End& end, u64 round) {
  const u64 door = load(&end.state->door), stage = load(&end.state->stage);
  if (acquire(&end.state->left) != round * end.count) return false;
  return (door & kWay) == kRelay ? is_up(&end.desk->done) : stage + 2 >= 2 * round;
}

__device__ void close_send(const End& end) {
  const u64 round = load(&end.state->round), told = load(&end.state->told);
  if (!await(end, [&] { return is_sent(end, round); })) return;
  const u64 door = atomicAnd_system(&end.state->door, ~(kWay | kOdd));
  if (door & kShut) return door & kOver ? void() : give_up(end);
  if ((door & kWay) == kRelay) set_token(&end.desk->done, false);
  note_way(end, told, door & kWay);
}

__device__ void send(const End& end, const Task& task, u32 block) {
  const Share share(end, task, block);
  const u32 acts = task.acts, partitions = task.last - task.first;
  if (!(acts & (kPrepare | kClose))) admit_successor();
  const Parcel<Block, 4> parcel(end.data + share.offset, end.flags & kLaid ? 0 : share.len);
  Link link = load(&end.state->link);
  if (acts & kEnter && end.flags & kPartitioned) {
    const u64 round = load(&end.state->round);
    for (u32 partition = task.first + threadIdx.x; partition < task.last; partition += blockDim.x)
      if (atomicAdd(&end.cell(partition).claim, 1ull) + 1 != round) refuse(end, kTwice, partition);
    __syncthreads();
  }
  u64 door = 0;
  if (share.leads() && acts & (kStart | kEnter)) {
    // None of these reads waits for another.
    const Suspicion suspicion(end);
    if (acts & kEnter) door = (u32)set_out(end, partitions);
    if (acts & kStart) door |= start_send(end);
    door |= suspicion.settle(end);
  } else if (share.leads() && acts & kLeave) {
    door = (u32)load(&end.state->door);
  }
  if (share.leads() && acts & kPrepare) prepare(end);

  if (acts & kLeave) {
    door = share.agree(door);
    const bool goes = door & kWay && !(door & kShut);
    if (goes && end.flags & kLaid) send_laid(task, door, link, share.offset, share.len, 0, 1);
    else if (goes) parcel.deliver(destination(end, door, link) + share.offset);
    if (!share.is_last()) return;
    if (goes) announce<Block>(end, door, link, task.first, task.last);
    else if (threadIdx.x == 0) refuse(end, door & kWay ? kStarved : kInactive, task.first), fence(true);
    if (threadIdx.x == 0) add(&end.state->left, (u64)partitions);
  }
  if (threadIdx.x == 0 && acts & kClose) close_send(end);
}

__device__ void start_receive(const End& end) {
  const u64 door = load(&end.state->door), round = load(&end.state->round) + 1, told = load(&end.state->told);
  const bool relayed = may_be_relayed(end, round);
  State* sender = find_peer(end);
  if (!check_start(end, door)) return;
  store(&end.state->round, round);
  set_bits(&end.state->door, kRelay);
  if (sender) raise_to(&sender->stage, 2 * round - 1);
  if (relayed) set_token(&end.desk->begun, true);
  else if (told < kLanding) set_token(&end.desk->handed_over, true);
}

// Returns the way of the partitions, or zero if the pair fails.
__device__ u64 await_partitions(const End& end, const Task& task, const Share& share, u64& round) {
  u64 way = 0;
  if (share.leads()) {
    round = load(&end.state->round);
    const Arrival first(end, task.first, round, may_be_relayed(end, round), false);
    if (await(end, first)) way = first.way;
    if (share.blocks > 1 && way != kDirect) fence(way == kRelay);
  }
  const u64 both = share.agree(way | round << 2);
  way = both & kWay, round = both >> 2;
  if (task.last - task.first == 1) return way;
  bool met = way;
  for (u32 partition = task.first + threadIdx.x; met && partition < task.last; partition += blockDim.x)
    met = await(end, Arrival(end, partition, round, way == kRelay, true));
  return __syncthreads_and(met) ? way : 0;
}

// Copies some partitions, or those of them that have this `claim`, as one of `blocks`.
__device__ void copy_tiles(const End& end, const Task& task, const char* from, char* to, u64 claim, u32 blocks) {
  const u64 each = claim ? end.size : (task.last - task.first) * end.size, tiles = (each + kTile - 1) / kTile;
  const u64 items = claim ? (task.last - task.first) * tiles : tiles, warps = blockDim.x / 32;
  for (u64 item = (blockIdx.x % blocks) * warps + threadIdx.x / 32; item < items; item += blocks * warps) {
    const u64 partition = task.first + (claim ? item / tiles : 0), within = (claim ? item % tiles : item) * kTile;
    if (claim && load(&end.cell(partition).claim) != claim) continue;
    const u64 offset = partition * end.size + within;
    copy<Warp>(from + offset, to + offset, min(kTile, each - within));
  }
}

// The same for a receiver that is not contiguous. All threads of a block read the same claims, which only the library
// makes on such an end.
__device__ void receive_laid(const Task& task, const char* from, u64 claim, u32 blocks) {
  const End end(task.handle);
  const u32 block = blockIdx.x % blocks;
  for (u32 first = task.first, last; first < task.last; first = last + 1) {
    for (last = first; last < task.last && (!claim || load(&end.cell(last).claim) == claim);) last++;
    if (last > first) copy_laid(task, nullptr, from, end.data, first * end.size, (last - first) * end.size, block, blocks);
  }
}

__device__ void close_receive(const End& end, u64 way, u64 round, u64 told, State* sender) {
  for (u32 index = threadIdx.x; way != kRelay && index < (end.size ? end.count : 1); index += blockDim.x)
    add(&end.cell(index).bases[round & 1], (end.size ? end.size : kWhole) + (way == kLanding ? kLanded : 0));
  if (threadIdx.x != 0) return;
  if (way == kRelay) {
    if (!await(end, [&] { return is_up(&end.desk->done); })) return;
    set_token(&end.desk->opened, false);
    set_token(&end.desk->done, false);
    set_token(&end.desk->finished, true);
  }
  if (end.flags & kPartitioned) {
    // The program's kernels may have misused the request, or sent what was computed behind a failure.
    const u64 door = load(&end.state->door);
    if (door & kShut || load(&end.desk->gate) & kFailed) return door & kOver ? void() : give_up(end);
  }
  atomicAnd_system(&end.state->door, ~kWay);
  if ((sender = sender ? sender : find_peer(end))) raise_to(&sender->stage, 2 * round);
  note_way(end, told, way);
}

// Copies in those partitions that none of the program's kernels has.
__device__ void take_partitions(const End& end, const Task& task, u64 way, u64 round) {
  const u64 mine = 4 * round + kByLibrary;
  if (task.acts & kEnter) {
    for (u32 partition = task.first + threadIdx.x; partition < task.last; partition += blockDim.x) {
      u64* claim = &end.cell(partition).claim;
      if (const u64 old = load(claim); old <= 4 * round) atomicCAS(claim, old, mine);
    }
    __syncthreads();
  }
  if (task.acts & kCopy) {
    if (end.flags & kLaid) receive_laid(task, source(end, way, round), mine, 1);
    else copy_tiles(end, task, source(end, way, round), end.data, mine, 1);
    __syncthreads();
  }
  if (task.acts & kLeave) {
    fence(false);
    for (u32 partition = task.first + threadIdx.x; partition < task.last; partition += blockDim.x) {
      u64* claim = &end.cell(partition).claim;
      atomicCAS(claim, mine, 4 * round + kCopied);
      await(end, [&] { return acquire(claim) == 4 * round + kCopied; });
    }
    __syncthreads();
  }
}

__device__ void receive(const End& end, const Task& task, u32 block) {
  const Share share(end, task, block);
  if (task.acts == kStart) admit_successor();
  if (share.leads() && task.acts & kStart) start_receive(end);
  if (task.acts == kStart) return;

  const u64 told = load(&end.state->told);
  State* sender = load(&end.state->link.state);
  u64 round = load(&end.state->round);
  const u64 way = task.acts & kEnter ? await_partitions(end, task, share, round) : load(&end.state->way);
  if (share.leads() && !(task.acts & kLeave)) store(&end.state->way, way);

  const bool is_staged = way && way != kDirect;
  if (is_staged && end.flags & kPartitioned) take_partitions(end, task, way, round);
  else if (is_staged && end.flags & kLaid) copy_laid(task, nullptr, source(end, way, round), end.data, share.offset, share.len, 0, 1);
  else if (is_staged) Parcel<Block, 4>(source(end, way, round) + share.offset, share.len).deliver(end.data + share.offset);
  if (share.is_last() && way && task.acts & kClose) close_receive(end, way, round, told, sender);
}

// The host looks at the relay's tokens itself. An act that would fail counts as passing.
__device__ void test(const End& end, const Task& task) {
  const u64 door = load(&end.state->door), round = load(&end.state->round);
  bool passes = true;
  if (end.flags & kSends) {
    passes = (door & kWay) != kRelay && (task.acts & kPrepare ? is_cleared(end, round) : is_sent(end, round));
  } else {
    for (u32 partition = task.first + threadIdx.x; passes && partition < task.last; partition += blockDim.x)
      passes = Arrival(end, partition, round, false, false)();
  }
  passes = __syncthreads_and(passes);
  if (threadIdx.x == 0) store(&end.desk->answer, u64(passes || door & kShut || load(&end.desk->gate)));
}

// The claim of a receiver with no partitions is the last round that has been copied in this way.
__device__ void peek(const End& end) {
  const u64 round = load(&end.state->round);
  const Arrival arrival(end, 0, round, false, false);
  const bool has_landed = load(&end.state->door) == kRelay && arrival() && arrival.way == kLanding;
  store(&end.state->way, has_landed ? kLanding : 0ull);
  if (has_landed) store(&end.cell(0).claim, round);
}

__device__ void begin(const Launch& launch) {
  await_predecessor();
  if (launch.reached && blockIdx.x == 0 && threadIdx.x == 0) store(launch.clock, launch.reached);
}

__device__ void work(const Task& task, u32 block) {
  const End end(task.handle);
  if (task.acts & kTest) test(end, task);
  else if (task.acts & kPeek) threadIdx.x ? void() : peek(end);
  else if (end.flags & kSends) send(end, task, block);
  else receive(end, task, block);
}

__device__ __noinline__ void conclude(const Launch& launch, const Task& first) {
  __syncthreads();
  if (threadIdx.x != 0) return;
  fence(true);
  if (gridDim.x == 1 || atomicInc(&End(first.handle).state->blocks_done, gridDim.x - 1) == gridDim.x - 1)
    store(launch.clock, launch.finished);
}

// This block's task, and which of its blocks this is.
template <int N>
__device__ const Task& find_task(const Batch<N>& batch, u32& block) {
  block = blockIdx.x;
  if (gridDim.x == batch.launch.tasks) return block = 0, batch.tasks[blockIdx.x];
  u32 index = 0;
  while (block >= batch.tasks[index].blocks) block -= batch.tasks[index++].blocks;
  return batch.tasks[index];
}

extern "C" __global__ void __launch_bounds__(512, 2) sw_rounds(const __grid_constant__ Batch<32> batch) {
  u32 block;
  const Task& task = find_task(batch, block);
  begin(batch.launch);
  work(task, block);
  if (batch.launch.finished) conclude(batch.launch, batch.tasks[0]);
}

#include "short_rounds.cuh"

// The long copies of a batch, each by as many blocks. It never waits.
extern "C" __global__ void __launch_bounds__(512, 2) sw_round_copies(const __grid_constant__ Batch<32> batch) {
  const u32 blocks = batch.tasks[0].blocks;
  const Task& task = batch.tasks[blockIdx.x / blocks];
  const End end(task.handle);
  await_predecessor();
  admit_successor();
  if (end.flags & kSends) {
    const u64 door = load(&end.state->door);
    Link link = load(&end.state->link);
    const u64 first = task.first * end.size, len = (task.last - task.first) * end.size;
    if (!(end.flags & kLaid)) {
      if (door & kWay && !(door & kShut)) copy_tiles(end, task, end.data, destination(end, door, link), 0, blocks);
    } else if (const u64 agreed = Block::share(door); agreed & kWay && !(agreed & kShut)) {
      send_laid(task, agreed, link, first, len, blockIdx.x % blocks, blocks);
    }
  } else if (const u64 way = load(&end.state->way), round = load(&end.state->round); way && way != kDirect) {
    const u64 claim = end.flags & kPartitioned ? 4 * round + kByLibrary : 0;
    if (!claim && !(task.acts & kPeek) && load(&end.cell(0).claim) == round) return;
    if (end.flags & kLaid) receive_laid(task, source(end, way, round), claim, blocks);
    else copy_tiles(end, task, source(end, way, round), end.data, claim, blocks);
  }
}
