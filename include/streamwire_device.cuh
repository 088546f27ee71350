// Partitioned communication from inside a kernel. It includes nothing, and compiles under nvcc and NVRTC as C++11
// or later, for compute capability 7.0 and up.
//
// Take a handle from a partitioned request on device memory, and pass it to kernels by value. Kernels may use it
// between the request's start and its wait. Each function has three forms:
//
//   _thread  is called by one thread, which does all of the copying;
//   _warp    is called by all 32 threads of a warp, with the same arguments;
//   _block   is called by all threads of a block, with the same arguments.
//
// The warp and block forms synchronise their threads, and return the same value to each. A result below zero is an
// error, which the request's wait also reports on the host. The functions are at the end of this file.
#ifndef STREAMWIRE_DEVICE_CUH
#define STREAMWIRE_DEVICE_CUH

#ifndef SW_DEVICE_HANDLE_DEFINED
#define SW_DEVICE_HANDLE_DEFINED
typedef struct sw_device_handle {
  unsigned long long opaque[8];
} sw_device_handle;
#endif

enum {
  SW_DEVICE_FAILED = -1,  // the peer is lost, the time has run out, or the request has failed in another way
  SW_DEVICE_INVALID = -2  // the partition is out of range or marked twice, or this end cannot make the call
};

// What follows, up to the functions at the end, is private, and must be of the same release as the library.
//
// A round goes one of three ways. By the relay, kernels copy to or from the end's image in host memory and leave the
// rest to the CPUs. Once the two ends have mapped each other they hand over for good: the sender then writes to the
// receiver's buffer if the receiver has started, and otherwise to one of its two landings, and adds what it wrote
// to the receiver's tallies. Rounds are counted in device memory, so every launch can be replayed.
namespace sw_detail {

typedef unsigned int u32;
typedef unsigned long long u64;

// Bits of a desk's gate, and of a handle's flags.
enum : u64 { kFailed = 1, kEnded = 2, kReleased = 4, kPeerGone = 8 };
enum : u32 { kSends = 1, kMayLink = 2, kFar = 4, kPartitioned = 8, kNullPeer = 16, kWary = 32 };
// Why a kernel stops a pair.
enum : u64 { kStarved = 1, kOutOfRange = 2, kTwice = 3, kInactive = 4, kWrongEnd = 5, kActive = 6 };
// A door holds the way of the round, or zero between rounds. Its high half counts the partitions that have set out.
enum : u64 { kRelay = 1, kLanding = 2, kDirect = 3, kWay = 3, kOdd = 4, kShut = 8, kOver = 16 };
// A tally gains this in each round that goes by a landing. An empty buffer has one tally, which gains kWhole.
enum : u64 { kLanded = 1ull << 62, kWhole = 1 << 20 };
// A claim is four times the round, plus who is copying the partition in.
enum : u64 { kByProgram = 1, kByLibrary = 2, kCopied = 3 };
// Reads of host memory take a microsecond and do not overlap, so waits look at the desk only this often.
enum : u64 { kNanosecondsBetweenLooks = 50000 };

struct State;

struct alignas(16) Link {
  State* state;
  char* buffer;  // null if it cannot be mapped
  char* landings;
  u64 tally_size;
};

// In pinned host memory. crates/streamwire-proto/src/desk.rs explains it.
struct Desk {
  alignas(128) u64 gate;
  u64 linked;
  u64 link[4];
  alignas(128) u64 fault;
  u64 parked, handed_over, answer, way, awaited;
  alignas(128) u64 begun;
  u64 asked, opened, done, finished;
  alignas(128) u64 counter;
};

struct Cell {
  u64 tallies[2];  // by the round's parity
  u64 bases[2];    // the tallies as they were before the round
  u64 claim;       // at a sender, how often the partition has been marked
  u64 unused;
};

// In device memory, with a cell for each partition after it.
struct alignas(128) State {
  u64 door;
  u64 left;  // how many partitions that have set out are through
  u64 round;
  u64 stage;  // a sender's copy of its receiver's: twice its finished rounds, plus one if it has started another
  Link link;
  u64 handed_over_at;
  u64 looked_at;
  u64 way;
  u64 spare;      // stands in for the words that a rank has only if its kernels wait
  u64 told;       // the way that the desk was last told of
  u64 unwatched;  // the last unwatched wait that this end has been found to have survived
  u64 verdict;    // what the first block of a task tells the others
  u64 chosen;     // the same, in the kernels of short messages
  u32 blocks_copied, slices_done, blocks_done;
};

struct End {
  State* state;
  Desk* desk;
  char* data;
  u64* failure_seen;  // some kernel of this rank has given up
  u64* unwatched;     // changes after each wait that no kernel has watched
  u64 size;
  u32 count, flags;

  __device__ explicit End(const sw_device_handle& handle)
      : state((State*)handle.opaque[0]), desk((Desk*)handle.opaque[1]), data((char*)handle.opaque[2]),
        failure_seen((u64*)handle.opaque[3]), unwatched((u64*)handle.opaque[4]), size(handle.opaque[5]),
        count((u32)handle.opaque[6]), flags((u32)handle.opaque[7]) {}

  __device__ static u64 padded(u64 len) { return (len + 255) & ~255ull; }
  __device__ Cell& cell(u32 partition) const { return ((Cell*)(state + 1))[partition]; }
  __device__ u64* mark(u32 partition) const { return (u64*)(desk + 1) + partition; }
  __device__ char* image() const { return (char*)desk + padded(sizeof(Desk) + 16ull * count); }
  __device__ char* landings() const { return (char*)state + padded(sizeof(State) + sizeof(Cell) * count); }
  __device__ u64 landing_offset(bool odd) const { return odd ? padded(size * count) : 0; }
};

struct Thread {
  __device__ static u32 rank() { return 0; }
  __device__ static u32 size() { return 1; }
  __device__ static void sync() { asm volatile("" ::: "memory"); }
  __device__ static u64 share(u64 value) { return value; }
};

struct Warp {
  __device__ static u32 rank() { return ((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) % 32; }
  __device__ static u32 size() { return 32; }
  __device__ static void sync() { __syncwarp(); }
  __device__ static u64 share(u64 value) { return sync(), __shfl_sync(~0u, value, 0); }
};

struct Block {
  __device__ static u32 rank() { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
  __device__ static u32 size() { return blockDim.x * blockDim.y * blockDim.z; }
  __device__ static void sync() { __syncthreads(); }
  __device__ static u64 share(u64 value) {
    __shared__ u64 shared;
    if (rank() == 0) shared = value;
    sync();
    value = shared;
    sync();
    return value;
  }
};

template <class T>
__device__ inline T load(const T* word) { return *(const volatile T*)word; }
template <class T>
__device__ inline void store(T* word, T value) { *(volatile T*)word = value; }

__device__ inline u64 acquire(const u64* word) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

// An atomic that returns nothing. On an address that might be shared memory, the built-in ones wait for an answer.
#define SW_REDUCTION(name, scope, operation)                                                                 \
  __device__ inline void name(u64* word, u64 value) {                                                        \
    asm volatile("red.relaxed." scope ".global." operation " [%0], %1;" ::"l"(word), "l"(value) : "memory"); \
  }
SW_REDUCTION(add, "sys", "add.u64")
SW_REDUCTION(raise_to, "sys", "max.u64")
SW_REDUCTION(set_bits, "sys", "or.b64")
// Over PCIe, host memory has atomics only among one GPU's threads. A CPU sees them after a far fence.
SW_REDUCTION(add_on_host, "gpu", "add.u64")
SW_REDUCTION(raise_on_host, "gpu", "max.u64")
#undef SW_REDUCTION

__device__ inline void fence(bool far) {
  if (far) asm volatile("fence.acq_rel.sys;" ::: "memory");
  else asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

__device__ inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// The high half of a token is the CPU's.
__device__ inline void set_token(u64* token, bool up) { store((u32*)token, (u32)up); }
__device__ inline bool is_up(const u64* token) { return acquire(token) & 1; }

__device__ inline ulonglong2 load_two(const void* words) {
  ulonglong2 two;
  asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];" : "=l"(two.x), "=l"(two.y) : "l"(words) : "memory");
  return two;
}

__device__ inline Link load(const Link* link) {
  const ulonglong2 first = load_two(&link->state), second = load_two(&link->landings);
  return {(State*)first.x, (char*)first.y, (char*)second.x, second.y};
}

// The other end's state, once the CPU has mapped it.
__device__ inline State* find_peer(const End& end) {
  if (!(end.flags & kMayLink)) return nullptr;
  if (State* known = load(&end.state->link.state)) return known;
  if (!is_up(&end.desk->linked)) return nullptr;
  const u64* words = end.desk->link;
  const Link link = {(State*)load(words), (char*)load(words + 1), (char*)load(words + 2), load(words + 3)};
  store(&end.state->link.buffer, link.buffer);
  store(&end.state->link.landings, link.landings);
  store(&end.state->link.tally_size, link.tally_size);
  fence(false);
  store(&end.state->link.state, link.state);
  fence(false);
  return link.state;
}

template <class Word>
__device__ inline void copy_words(const char* from, char* to, u64 len, u32 rank, u32 threads) {
  const u64 head = min(len, (0 - (u64)to) % sizeof(Word)), words = (len - head) / sizeof(Word);
  const Word* source = (const Word*)(from + head);
  Word* destination = (Word*)(to + head);
  for (u64 first = rank; first < words; first += 4 * threads) {
    Word held[4];
#pragma unroll
    for (u32 i = 0; i < 4; i++)
      if (first + i * threads < words) held[i] = __ldcg(source + first + i * threads);
#pragma unroll
    for (u32 i = 0; i < 4; i++)
      if (first + i * threads < words) destination[first + i * threads] = held[i];
  }
  const u64 body = words * sizeof(Word);
  for (u64 odd = rank; odd < len - body; odd += threads) {
    const u64 byte = odd < head ? odd : body + odd;
    to[byte] = __ldcg(from + byte);
  }
}

template <class Group>
__device__ __noinline__ void copy(const char* from, char* to, u64 len) {
  const u64 skew = (u64)from ^ (u64)to;
  if (skew % 16 == 0) copy_words<uint4>(from, to, len, Group::rank(), Group::size());
  else if (skew % 4 == 0) copy_words<u32>(from, to, len, Group::rank(), Group::size());
  else copy_words<char>(from, to, len, Group::rank(), Group::size());
}

// A short copy whose loads are under way while its destination is being found out.
template <class Group, u32 Words>
struct Parcel {
  const char* from;
  u64 len;
  bool is_short;
  uint4 words[Words];

  __device__ Parcel(const char* from, u64 len)
      : from(from), len(len), is_short(((u64)from | len) % 16 == 0 && len <= 16 * Words * Group::size()) {
#pragma unroll
    for (u32 i = 0; i < Words; i++)
      if (is_short && has(i)) words[i] = __ldcg((const uint4*)from + index(i));
  }

  __device__ static u32 index(u32 i) { return i * Group::size() + Group::rank(); }
  __device__ bool has(u32 i) const { return 16 * index(i) < (u32)len; }

  __device__ void deliver(char* to) const {
    if (!is_short || (u64)to % 16 != 0) return copy<Group>(from, to, len);
#pragma unroll
    for (u32 i = 0; i < Words; i++)
      if (has(i)) ((uint4*)to)[index(i)] = words[i];
  }
};

// Stops the pair. Its next wait reports why.
__device__ inline void refuse(const End& end, u64 why, u32 partition) {
  if (!(atomicOr_system(&end.state->door, kShut) & kShut)) store(&end.desk->fault, why | (u64)partition << 8);
}

// Ends a wait in failure, once the CPU has failed what is queued behind it and the sender can write no more.
__device__ __noinline__ inline void give_up(End end) {
  refuse(end, kStarved, 0);
  while (!(acquire(&end.desk->gate) & kReleased)) __nanosleep(2000);
  State* sender = end.flags & kSends ? nullptr : find_peer(end);
  if (sender) atomicOr_system(&sender->door, kShut), fence(true);
  for (; sender; __nanosleep(2000)) {
    const u32 left = (u32)acquire(&sender->left);
    if (left == load(&sender->door) >> 32 || load(&end.desk->gate) & kPeerGone) break;
  }
  store(end.failure_seen, 1ull);
  fence(false);
  set_bits(&end.state->door, kOver);
}

// The partition that a condition is about, counted from one.
template <class Condition>
__device__ inline u64 partition_of(const Condition&) { return 0; }

// Gives up if the condition can no longer be met, and says whether it has. One thread looks for all that wait.
template <class Condition>
__device__ inline bool look(const End& end, const Condition& is_met) {
  const u64 now = nanoseconds(), last = load(&end.state->looked_at);
  if (now - last <= kNanosecondsBetweenLooks || atomicCAS(&end.state->looked_at, last, now) != last) return false;
  const u64 door = load(&end.state->door), gate = acquire(&end.desk->gate);
  if (door & kShut || gate & kFailed || (gate & kEnded && !is_met())) return give_up(end), true;
  // The CPU clears this, and times the wait for as long as it keeps coming back.
  store(&end.desk->parked, load(&end.state->round));
  store(&end.desk->awaited, partition_of(is_met));
  return false;
}

// Returns false if the pair fails first.
template <class Condition>
__device__ inline bool await(const End& end, const Condition& is_met) {
  for (;; look(end, is_met)) {
    const u64 door = load(&end.state->door);
#pragma unroll 1
    for (u32 polls = door & (kShut | kOver) ? 1 : 64; polls; polls--)
      if (is_met()) return true;
    if (door & kOver) return false;
  }
}

// Counts partitions as set out, and returns the door. Only the group's first thread calls it.
__device__ inline u64 set_out(const End& end, u32 partitions) {
  return atomicAdd_system(&end.state->door, (u64)partitions << 32);
}

// Where a sender's bytes go. `link` may have been read before it was whole.
__device__ inline char* destination(const End& end, u64 door, Link& link) {
  if ((door & kWay) == kRelay) return end.image();
  if (!link.state || !link.landings || !link.tally_size || ((door & kWay) == kDirect && !link.buffer)) {
    fence(false);
    link = load(&end.state->link);
  }
  return (door & kWay) == kDirect ? link.buffer : link.landings + end.landing_offset(door & kOdd);
}

// Tells the receiver of partitions that the group has copied and synchronised after.
template <class Group>
__device__ inline void announce(const End& end, u64 door, const Link& link, u32 first, u32 last) {
  const u32 rank = Group::rank();
  if ((door & kWay) == kRelay) {
    if (first + rank < last) fence(true);
    for (u32 partition = first + rank; partition < last; partition += Group::size()) set_token(end.mark(partition), true);
    return;
  }
  const u64 each = link.tally_size, spare = kWhole - end.count;
  const u64 from = end.size ? first * end.size : first ? spare + first : 0, to = end.size ? last * end.size : spare + last;
  u64 index = (each == end.size ? first : from / each) + rank;
  if (index * each < to) fence(end.flags & kFar);
  for (; index * each < to; index += Group::size()) {
    const u64 start = max(from, index * each), landed = (door & kWay) == kLanding && start == index * each ? kLanded : 0;
    Cell& cell = ((Cell*)(link.state + 1))[index];
    add(&cell.tallies[(door & kOdd) != 0], min(to, (index + 1) * each) - start + landed);
  }
}

// What `pready` does in all but the commonest case. Only the group's first thread has the door and `is_new`.
template <class Group>
__device__ __noinline__ int send_partition(End end, u32 partition, u64 door, bool is_new, bool wary) {
  const bool leads = Group::rank() == 0;
  if (leads && !(door & kShut) && (!(door & kWay) || !is_new)) {
    refuse(end, door & kWay ? kTwice : kInactive, partition);
    door = 0;
  } else if (leads && wary && (door & kWay) != kRelay && load(&end.desk->gate) & kFailed) {
    door |= kShut;
  }
  door = Group::share(door);
  const bool goes = door & kWay && !(door & kShut);
  if (goes) {
    Link link = load(&end.state->link);
    const u64 offset = partition * end.size;
    copy<Group>(end.data + offset, destination(end, door, link) + offset, end.size);
    Group::sync();
    announce<Group>(end, door, link, partition, partition + 1);
  } else if (leads) {
    refuse(end, kStarved, 0);
    fence(false);
  }
  if (leads) add(&end.state->left, 1ull);
  return goes ? 0 : door ? SW_DEVICE_FAILED : SW_DEVICE_INVALID;
}

// The result of a call that names no partition of a pair.
__device__ __noinline__ inline int refuse_call(End end, u32 partition, bool sends, bool leads) {
  const bool is_wrong_end = sends != bool(end.flags & kSends);
  if (!is_wrong_end && partition < end.count) return !sends;
  if (leads && !(end.flags & kNullPeer)) refuse(end, is_wrong_end ? kWrongEnd : kOutOfRange, partition);
  return SW_DEVICE_INVALID;
}

// A lone thread takes some cycles for each instruction, so the direct way between equal partitions is spelled out.
template <class Group>
__device__ inline int pready(const End& end, u32 partition) {
  const bool leads = Group::rank() == 0;
  if (partition >= end.count || (end.flags & (kSends | kNullPeer)) != kSends) return refuse_call(end, partition, true, leads);
  Group::sync();
  u64 door = 0, marked = 0, round = 0, wary = 0;
  const u64 offset = partition * end.size;
  const Parcel<Group, 1> parcel(end.data + offset, end.size);
  const Link link = load(&end.state->link);
  if (leads) {
    round = load(&end.state->round), wary = load(end.failure_seen);
    marked = atomicAdd(&end.cell(partition).claim, 1ull), door = set_out(end, 1);
  }

  char* to = link.buffer + offset;
  u64* tallies = ((Cell*)(link.state + 1))[partition].tallies;
  const bool is_linked = (link.state != nullptr) & (link.buffer != nullptr) & (link.tally_size == end.size) & !wary;
  if (!Group::share(is_linked & (marked + 1 == round) & (((u32)door & ~(u32)kOdd) == kDirect)))
    return send_partition<Group>(end, partition, (u32)door, marked + 1 == round, wary);
  parcel.deliver(link.buffer ? to : load(&end.state->link.buffer) + offset);
  Group::sync();
  if (leads) {
    u64* tally = tallies + (round & 1);
    fence(end.flags & kFar);
    add(tally, end.size);
    add(&end.state->left, 1ull);
  }
  return 0;
}

// Watches one partition of a receiver's round.
struct Arrival {
  const End& end;
  const u64* tally;
  const u64* mark;
  u64 base;
  // Whether it may come by the relay, and whether the marks are known to be this round's.
  bool by_relay;
  mutable bool opened;
  mutable u64 way;

  __device__ Arrival(const End& end, u32 partition, u64 round, bool by_relay, bool opened)
      : end(end), tally(&end.cell(end.size ? partition : 0).tallies[round & 1]), mark(end.mark(partition)),
        base(load(tally + 2)), by_relay(by_relay), opened(opened), way(0) {}

  __device__ bool operator()() const {
    const u64 gained = acquire(tally) - base;
    if ((gained & ~kLanded) == (end.size ? end.size : kWhole)) way = gained & kLanded ? kLanding : kDirect;
    else if (by_relay && !gained && (opened = opened || is_up(&end.desk->opened)) && is_up(mark)) way = kRelay;
    return way;
  }
};

__device__ inline u64 partition_of(const Arrival& arrival) { return arrival.mark - arrival.end.mark(0) + 1; }

__device__ inline bool may_be_relayed(const End& end, u64 round) { return load(&end.state->handed_over_at) - 1 >= round; }

// Where a receiver finds the bytes of a round that is not direct.
__device__ inline const char* source(const End& end, u64 way, u64 round) {
  return way == kRelay ? end.image() : end.landings() + end.landing_offset(round & 1);
}

// What `parrived` does unless the partition comes the direct way, and soon.
template <class Group>
__device__ __noinline__ int receive_partition(End end, u32 partition, bool waits) {
  const bool leads = Group::rank() == 0;
  // Beside a way, which means that this group has to copy the partition in, and comes with the round.
  enum : u64 { kNotYet = 0, kThere = kDirect, kNever = 4 };
  u64* claim = &end.cell(partition).claim;
  u64 verdict = kThere;
  if (leads) {
    const u64 door = load(&end.state->door), round = load(&end.state->round);
    const Arrival arrival(end, partition, round, may_be_relayed(end, round), false);
    if (door & kOver) {
      verdict = kNever;
    } else if (!(door & (kWay | kShut))) {
      // As in MPI, everything has arrived between rounds.
    } else if (!(waits ? await(end, arrival) : arrival())) {
      verdict = waits || look(end, arrival) ? kNever : kNotYet;
    } else if (arrival.way != kDirect && atomicMax(claim, 4 * round + kByProgram) <= 4 * round) {
      verdict = arrival.way | round << 3;
    } else if (arrival.way != kDirect) {
      const auto is_copied = [&] { return acquire(claim) == 4 * round + kCopied; };
      verdict = waits ? (await(end, is_copied) ? kThere : kNever) : is_copied() ? kThere : kNotYet;
    }
  }
  verdict = Group::share(verdict);
  if (const u64 round = verdict >> 3) {
    const u64 offset = partition * end.size;
    copy<Group>(source(end, verdict & kWay, round) + offset, end.data + offset, end.size);
    Group::sync();
    if (leads) fence(false), store(claim, 4 * round + kCopied);
  }
  return verdict == kNever ? SW_DEVICE_FAILED : verdict != kNotYet;
}

template <class Group>
__device__ inline int parrived(const End& end, u32 partition, bool waits) {
  const bool leads = Group::rank() == 0;
  if (partition >= end.count || end.flags & (kSends | kNullPeer)) return refuse_call(end, partition, false, leads);
  bool is_there = false;
  if (leads) {
    const Cell& cell = end.cell(partition);
    const ulonglong2 bases = load_two(cell.bases);
    const bool odd = load(&end.state->round) & 1;
    const u64 base = odd ? bases.y : bases.x, *tally = &cell.tallies[odd];
    u64 gained;
#pragma unroll 1
    for (u32 polls = waits ? 16 : 1; !(gained = acquire(tally) - base) && --polls;) {}
    is_there = gained == end.size && gained;
  }
  return Group::share(is_there) ? 1 : receive_partition<Group>(end, partition, waits);
}

}  // namespace sw_detail

// How many partitions this end has.
__device__ inline unsigned sw_partitions(const sw_device_handle& handle) { return sw_detail::End(handle).count; }

// The length of each, in bytes.
__device__ inline unsigned long long sw_partition_bytes(const sw_device_handle& handle) {
  return sw_detail::End(handle).size;
}

// Where a partition is in this end's buffer.
__device__ inline void* sw_partition(const sw_device_handle& handle, unsigned partition) {
  const sw_detail::End end(handle);
  return end.data + partition * end.size;
}

#define SW_DEVICE_FORMS(form, Group)                                                                   \
  /* Sends a partition that the calling threads have written, or have seen written. It never waits. */ \
  __device__ inline int sw_pready_##form(const sw_device_handle& handle, unsigned partition) {         \
    return sw_detail::pready<sw_detail::Group>(sw_detail::End(handle), partition);                     \
  }                                                                                                    \
  /* 1 if the partition has arrived, so that the calling threads may use it, and 0 if not yet. */      \
  __device__ inline int sw_parrived_##form(const sw_device_handle& handle, unsigned partition) {       \
    return sw_detail::parrived<sw_detail::Group>(sw_detail::End(handle), partition, false);            \
  }                                                                                                    \
  /* Waits until the partition has arrived, and then returns 0. */                                     \
  __device__ inline int sw_pwait_##form(const sw_device_handle& handle, unsigned partition) {          \
    return min(sw_detail::parrived<sw_detail::Group>(sw_detail::End(handle), partition, true), 0);     \
  }

SW_DEVICE_FORMS(thread, Thread)
SW_DEVICE_FORMS(warp, Warp)
SW_DEVICE_FORMS(block, Block)
#undef SW_DEVICE_FORMS

#endif
