// Copies between memory that is not contiguous. crates/streamwire-proto/src/shape/mod.rs writes the walks.
#pragma once

namespace sw_walk {

using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 kNearSteps = 5;

struct Step {
  u64 count, stride;
};

// Where each byte of a message is. All zeros is contiguous.
//
// A tail comes just before it. For strides that has the steps which do not fit here. For a list it has the offset of
// each block, and then, if their lengths differ, the position at which each ends.
struct Walk {
  u64 grain;  // has the low bits that any offset or length has
  u64 run;    // zero for blocks whose lengths differ
  u64 bias;
  u64 blocks, dimensions;
  u64 tail;  // its length in words, and once it is fetched its address
  Step steps[kNearSteps];
};

// A copy's source and destination.
struct Walks {
  Walk ends[2];

  // For shared memory. All threads of a block call it, and synchronise before they copy. Null is contiguous.
  __device__ void fetch(const Walk* from, const Walk* to) {
    if (threadIdx.x >= 32) return;
    const u32 word = threadIdx.x % 16;
    const Walk* walk = threadIdx.x < 16 ? from : to;
    const u64 value = walk ? ((const volatile u64*)walk)[word] : 0;
    ((u64*)ends)[threadIdx.x] = word == 5 ? (u64)walk - 8 * value : value;
  }

  // The same for those that are a kernel's argument. Reads of one address in host memory would not overlap.
  __device__ void adopt(const Walks& given) {
    if (threadIdx.x < 32) ((u64*)ends)[threadIdx.x] = ((const u64*)given.ends)[threadIdx.x];
  }
};

// Division is several times faster in 32 bits.
__device__ inline u64 divide(u64& number, u64 by) {
  const u64 quotient = (number | by) >> 32 ? number / by : (u32)number / (u32)by, rest = number - quotient * by;
  return number = quotient, rest;
}

__device__ inline u64 locate(const Walk& walk, u64 position) {
  const u64* tail = (const u64*)walk.tail;
  if (!walk.run) {
    if (!walk.blocks) return position;
    const u64* ends = tail + walk.blocks;
    u32 low = 0;
    for (u32 high = walk.blocks - 1; low < high;) {
      const u32 middle = (low + high) / 2;
      if (__ldg(ends + middle) <= position) low = middle + 1;
      else high = middle;
    }
    return walk.bias + __ldg(tail + low) + position - (low ? __ldg(ends + low - 1) : 0);
  }
  u64 offset = walk.bias + divide(position, walk.run);
  if (walk.blocks) return offset + __ldg(tail + position);
#pragma unroll 1
  for (u32 dimension = 0, last = walk.dimensions - 1;; dimension++) {
    const Step step = dimension < kNearSteps ? walk.steps[dimension] : ((const Step*)tail)[dimension - kNearSteps];
    if (dimension == last) return offset + position * step.stride;
    offset += divide(position, step.count) * step.stride;
  }
}

constexpr u32 kUnroll = 4;

template <class Word>
__device__ inline void move_words(const char* const (&from)[kUnroll], char* const (&to)[kUnroll]) {
  Word held[kUnroll];
#pragma unroll
  for (u32 i = 0; i < kUnroll; i++)
    if (to[i]) held[i] = __ldcg((const Word*)from[i]);
#pragma unroll
  for (u32 i = 0; i < kUnroll; i++)
    if (to[i]) __stcg((Word*)to[i], held[i]);
}

// Goes through a message in equal steps with no division, if that is contiguous or has one or two dimensions.
struct Cursor {
  static constexpr u32 kEndless = 1u << 31;
  u32 run, count, into, index, by_into, by_index;
  u64 offset, by, next_run, next_row;

  __device__ static bool suits(const Walk& walk, u64 end) { return !walk.blocks && walk.dimensions <= 2 && end < kEndless / 2; }

  __device__ Cursor(const Walk& walk, u32 position, u32 step)
      : run(walk.run ? min(walk.run, (u64)kEndless) : kEndless),
        count(walk.dimensions == 2 ? min(walk.steps[0].count, (u64)kEndless) : kEndless) {
    const u64 stride = walk.steps[0].stride, row = walk.dimensions == 2 ? walk.steps[1].stride : 0;
    const auto split = [&](u32 bytes, u32& into, u32& index) {
      const u32 runs = bytes / run, rows = runs / count;
      into = bytes - runs * run, index = runs - rows * count;
      return into + index * stride + rows * row;
    };
    offset = walk.bias + split(position, into, index), by = split(step, by_into, by_index);
    next_run = stride - run, next_row = row - count * stride;
  }

  __device__ u64 next() {
    const u64 here = offset;
    offset += by, into += by_into, index += by_index;
    if (into >= run) into -= run, index++, offset += next_run;
    if (index >= count) index -= count, offset += next_row;
    return here;
  }
};

template <class Word, u32 Unroll>
__device__ __noinline__ void copy_by_cursors(const Walks& walks, const char* from, char* to, u32 at, u32 end) {
  const u32 step = blockDim.x * sizeof(Word);
  if (at >= end) return;
  Cursor source(walks.ends[0], at, step), destination(walks.ends[1], at, step);
  for (; at < end; at += Unroll * step) {
    Word held[Unroll];
#pragma unroll
    for (u32 i = 0; i < Unroll; i++)
      if (at + i * step < end) held[i] = __ldcg((const Word*)(from + source.next()));
#pragma unroll
    for (u32 i = 0; i < Unroll; i++)
      if (at + i * step < end) __stcg((Word*)(to + destination.next()), held[i]);
  }
}

// Copies `len` positions from `first` on, as one of `blocks`. Each takes positions in a row, and so needs only its own
// part of a list.
__device__ __noinline__ inline void copy(const Walks& walks, const char* from, char* to, u64 first, u64 len, u32 block,
                                         u32 blocks) {
  const u32 bits = (u64)from | (u64)to | first | len | walks.ends[0].grain | walks.ends[1].grain | 16, word = bits & -bits;
  const u64 share = ((len + blocks - 1) / blocks + 127) & ~127ull;
  const u64 start = first + min(len, block * share), end = first + min(len, (block + 1) * share);
  if (word >= 4 && Cursor::suits(walks.ends[0], end) && Cursor::suits(walks.ends[1], end)) {
    const u32 at = start + threadIdx.x * word;
    if (word == 16) return copy_by_cursors<uint4, 4>(walks, from, to, at, end);
    if (word == 8) return copy_by_cursors<u64, 8>(walks, from, to, at, end);
    return copy_by_cursors<u32, 8>(walks, from, to, at, end);
  }
  for (u64 at = start + threadIdx.x * word; at < end; at += kUnroll * blockDim.x * word) {
    const char* sources[kUnroll];
    char* destinations[kUnroll];
#pragma unroll
    for (u32 i = 0; i < kUnroll; i++) {
      const u64 position = at + i * blockDim.x * word;
      sources[i] = position < end ? from + locate(walks.ends[0], position) : nullptr;
      destinations[i] = position < end ? to + locate(walks.ends[1], position) : nullptr;
    }
    if (word == 16) move_words<uint4>(sources, destinations);
    else if (word == 8) move_words<u64>(sources, destinations);
    else if (word == 4) move_words<u32>(sources, destinations);
    else if (word == 2) move_words<unsigned short>(sources, destinations);
    else move_words<unsigned char>(sources, destinations);
  }
}

}  // namespace sw_walk
