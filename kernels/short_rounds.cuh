// Part of rounds.cu: its `send` and `receive` once more, in a straight line, for a request with no partitions that has
// handed over. A short message is bound by the instructions between the end of the kernel before it and its flag, and
// between that and the end of its receive. Each block has a slice that fits in its registers. All else is out of the way.
#pragma once

__device__ __noinline__ void work_at_length(const Task& task, u32 block) { work(task, block); }
__device__ __noinline__ void close_at_length(const Task& task) { close_send(End(task.handle)); }
__device__ __noinline__ void tell_way(const Task& task, u64 told, u64 way) { note_way(End(task.handle), told, way); }
__device__ __noinline__ bool has_survived(const Task& task) {
  const End end(task.handle);
  return !Suspicion(end).settle(end);
}

__device__ __noinline__ void stop_short(const Task& task, u64 door) {
  const End end(task.handle);
  if (!(door & kShut)) refuse(end, kActive, 0);
  if (task.acts & kClose && !(door & kOver)) give_up(end);
}

// What a tally has gained once the whole message is there, or zero.
__device__ u64 gain(const End& end, const u64* tally, u64 base) {
  const u64 gained = acquire(tally) - base;
  return (gained & ~kLanded) == (end.size ? end.size : kWhole) ? gained : 0;
}

__device__ __noinline__ u64 await_gain(const Task& task, const u64* tally, u64 base) {
  const End end(task.handle);
  u64 gained;
  return await(end, [&] { return gained = gain(end, tally, base); }) ? gained : 0;
}

// `Shared` says that a task may have several blocks.
template <class Word, u32 Words, bool Shared>
struct Slice {
  Word words[Words];
  const u64 offset;
  const u32 len;

  __device__ static u32 blocks(const Task& task) { return Shared ? task.blocks : 1; }
  __device__ static u32 capacity() { return Words * sizeof(Word) * blockDim.x; }
  __device__ static u32 index(u32 i) { return i * blockDim.x + threadIdx.x; }

  __device__ Slice(const char* from, u64 size, u32 number)
      : offset(Shared ? (u64)number * capacity() : 0), len(Shared ? min(size - offset, (u64)capacity()) : size) {
#pragma unroll
    for (u32 i = 0; i < Words; i++)
      if (index(i) < len / sizeof(Word)) words[i] = __ldcg((const Word*)(from + offset) + index(i));
  }

  __device__ void put(char* to) const {
#pragma unroll
    for (u32 i = 0; i < Words; i++)
      if (index(i) < len / sizeof(Word)) __stcg((Word*)(to + offset) + index(i), words[i]);
  }

  __device__ static bool suits(const char* to) { return (u32)(u64)to % sizeof(Word) == 0; }
  __device__ static Slice of(const Task&, const End& end, u32 block) { return Slice(end.data, end.size, block); }
  __device__ void send(const Task&, char* to, State*) const { put(to); }

  __device__ static void land(const Task& task, const End& end, const char* landing, u32 block) {
    for (u32 number = block; (u64)number * capacity() < end.size; number += blocks(task))
      Slice(landing, end.size, number).put(end.data);
  }
};

// In place of a slice, for batches with buffers that are not contiguous. It holds nothing.
struct LaidSlice {
  u64 offset, len;

  __device__ static u32 blocks(const Task& task) { return task.blocks; }
  __device__ static bool suits(const char*) { return true; }

  __device__ static LaidSlice of(const Task& task, const End& end, u32 block) {
    const u64 each = End::padded((end.size + task.blocks - 1) / task.blocks), offset = min(end.size, block * each);
    return {offset, min(each, end.size - offset)};
  }

  __device__ void send(const Task& task, char* to, State* receiver) const {
    copy_laid(task, receiver, End(task.handle).data, to, offset, len, 0, 1);
  }

  __device__ static void land(const Task& task, const End& end, const char* landing, u32 block) {
    copy_laid(task, nullptr, landing, end.data, 0, end.size, block, task.blocks);
  }
};

// For one thread of each block. What the blocks have read of the state stays as it is until the last is through.
__device__ bool is_last_through(State* state, u32 blocks) {
  return blocks == 1 || atomicInc(&state->slices_done, blocks - 1) == blocks - 1;
}

// Both say whether they could. Every read is issued before any is looked at.
template <class Slice>
__device__ bool send_short(const Task& task, const End& end, u32 block) {
  State* state = end.state;
  const u32 blocks = Slice::blocks(task);
  const Slice slice = Slice::of(task, end, block);
  u64 round, way, amount, *tally;
  __shared__ char* destination;
  __shared__ State* written_directly;
  if (threadIdx.x == 0) {
    const Link link = load(&state->link);
    const ulonglong2 round_and_stage = load_two(&state->round);
    round = round_and_stage.x + 1;
    if (block == 0) {
      const Suspicion suspicion(end);
      const u32 door = set_out(end, 1);
      way = link.buffer && round_and_stage.y == 2 * round - 1 ? kDirect : kLanding;
      if (__builtin_expect(door | (suspicion.told < kLanding) | !Slice::suits(link.buffer) | suspicion.is_raised(end), 0)) {
        if (door || suspicion.told < kLanding || !Slice::suits(link.buffer) || !has_survived(task)) {
          add(&state->door, 0 - (1ull << 32));
          way = kRelay;
        }
      }
      if (blocks > 1) store(&state->chosen, way);
    } else {
      while (!(way = acquire(&state->chosen))) {}
    }
    destination = way == kDirect ? link.buffer : way == kLanding ? link.landings + end.landing_offset(round & 1) : nullptr;
    written_directly = way == kDirect ? link.state : nullptr;
    tally = &((Cell*)(link.state + 1))->tallies[round & 1];
    amount = (end.size ? slice.len : kWhole) + (way == kLanding && block == 0 ? kLanded : 0);
  }
  __syncthreads();
  char* to = destination;
  if (__builtin_expect(!to, 0)) {
    if (threadIdx.x == 0 && is_last_through(state, blocks)) store(&state->chosen, 0ull);
    return false;
  }
  slice.send(task, to, written_directly);
  __syncthreads();
  if (threadIdx.x != 0) return true;
  fence(end.flags & kFar);
  add(tally, amount);
  if (!is_last_through(state, blocks)) return true;
  if (blocks > 1) store(&state->chosen, 0ull);
  store(&state->round, round);
  set_bits(&state->door, way | (round & 1 ? kOdd : 0));
  add(&state->left, 1);
  if (task.acts & kClose) close_at_length(task);
  return true;
}

template <class Slice>
__device__ bool receive_short(const Task& task, const End& end, u32 block) {
  State *state = end.state, *sender = load(&state->link.state);
  const bool starts = task.acts & kStart, leads = threadIdx.x == 0;
  const u64 door = load(&state->door), told = load(&state->told), round = load(&state->round) + starts;
  const ulonglong2 bases = load_two(end.cell(0).bases);
  if (__builtin_expect(told < kLanding, 0)) return false;
  // A block may find the door shut that another has found open, so neither counts on the other then.
  if (__builtin_expect(__syncthreads_or(door != (starts ? 0 : kRelay)), 0)) {
    if (leads) stop_short(task, load(&state->door));
    return true;
  }
  if (leads && starts && block == 0) raise_to(&sender->stage, 2 * round - 1);
  if (!(task.acts & kClose)) {
    if (leads) store(&state->round, round), store(&state->door, (u64)kRelay);
    return true;
  }

  const u64 *tally = &end.cell(0).tallies[round & 1], base = round & 1 ? bases.y : bases.x;
  const char* landing = end.landings() + end.landing_offset(round & 1);
  u64 gained = 0;
  if (leads) {
#pragma unroll 1
    for (u32 polls = 64; !(gained = gain(end, tally, base)) && --polls;) {}
    if (__builtin_expect(!gained, 0)) gained = await_gain(task, tally, base);
  }
  const bool has_landed = __syncthreads_or(gained >= kLanded);
  if (has_landed) {
    Slice::land(task, end, landing, block);
    __syncthreads();
  }
  if (!gained || !is_last_through(state, Slice::blocks(task))) return true;
  store(&end.cell(0).bases[round & 1], base + gained);
  if (starts) store(&state->round, round);
  else store(&state->door, 0ull);
  raise_to(&sender->stage, 2 * round);
  if (__builtin_expect(told != (has_landed ? kLanding : kDirect), 0)) tell_way(task, told, has_landed ? kLanding : kDirect);
  return true;
}

template <class Slice, int N>
__device__ void run_short(const Batch<N>& batch, const Task& task, u32 block) {
  const End end(task.handle);
  begin(batch.launch);
  if (!(task.acts & kClose)) admit_successor();
  bool could = true;
  if (!(end.flags & kSends)) could = receive_short<Slice>(task, end, block);
  else if (task.acts & kStart) could = send_short<Slice>(task, end, block);
  else if (threadIdx.x == 0) close_at_length(task);
  if (__builtin_expect(!could, 0)) work_at_length(task, block);
  if (batch.launch.finished) conclude(batch.launch, batch.tasks[0]);
}

extern "C" __global__ void __launch_bounds__(128) sw_tiny_rounds(const __grid_constant__ Batch<16> batch) {
  run_short<Slice<u32, 1, false>>(batch, batch.tasks[blockIdx.x], 0);
}

extern "C" __global__ void __launch_bounds__(512, 2) sw_short_rounds(const __grid_constant__ Batch<16> batch) {
  run_short<Slice<uint4, 4, false>>(batch, batch.tasks[blockIdx.x], 0);
}

extern "C" __global__ void __launch_bounds__(256, 4) sw_sliced_rounds(const __grid_constant__ Batch<16> batch) {
  u32 block;
  const Task& task = find_task(batch, block);
  run_short<Slice<uint4, 4, true>>(batch, task, block);
}

extern "C" __global__ void __launch_bounds__(256, 4) sw_laid_rounds(const __grid_constant__ Batch<16> batch) {
  u32 block;
  const Task& task = find_task(batch, block);
  run_short<LaidSlice>(batch, task, block);
}
