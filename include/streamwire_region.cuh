// Put, get and signals from inside a kernel. It includes only its neighbour, whose notes on compilers and on the
// _thread, _warp and _block forms hold here too.
//
// Take a handle from an attached remote, or from a region, in device memory, and pass it to kernels by value. A result
// below zero is an error, which the host reports too, and after which the handle is of no more use. The functions are
// at the end of this file.
#ifndef STREAMWIRE_REGION_CUH
#define STREAMWIRE_REGION_CUH

#include "streamwire_device.cuh"

#ifndef SW_REGION_HANDLES_DEFINED
#define SW_REGION_HANDLES_DEFINED
typedef struct sw_remote_handle {
  unsigned long long opaque[10];
} sw_remote_handle;

typedef struct sw_region_handle {
  unsigned long long opaque[8];
} sw_region_handle;
#endif

// What follows, up to the functions at the end, is private, and must be of the same release as the library.
// crates/streamwire/src/endpoint/access/signals.rs explains how signals are counted.
namespace sw_detail {

// Why a kernel blows a fuse, beside kStarved.
enum : u64 { kLate = 2, kOutOfBounds = 3, kForbidden = 4, kNoSuchSignal = 5 };
enum : u64 { kMayRead = 1, kMayWrite = 2, kIsFar = 4 };
enum : u64 { kNanosecondsBetweenGates = 500000 };

// In pinned host memory. The gate has a desk's bits.
struct Fuse {
  alignas(128) u64 gate;
  alignas(128) u64 fault;
  u64 parked;  // a kernel that waits stores its place in the line here, above its signal, again and again
};

// Holds the caller until the CPU has failed what is queued behind it.
__device__ __noinline__ inline void blow(Fuse* fuse, u64* failure_seen, u64 why) {
  store(&fuse->fault, why);
  while (!(acquire(&fuse->gate) & kReleased)) __nanosleep(2000);
  store(failure_seen, 1ull);
  fence(false);
}

// A region's door counts, in twos, the kernels that are at its memory unknown to any CPU. Its low bit shuts it.
__device__ inline bool enter(u64* door) { return !(atomicAdd_system(door, 2ull) & 1); }
__device__ inline void leave(u64* door) { add(door, 0 - 2ull); }

// The data must have been fenced. The mirror is written when this returns.
__device__ inline void give_signal(u64* counter, u64* mirror) {
  raise_on_host(mirror, atomicAdd_system(counter, 1ull) + 1);
  fence(true);
}

// Only the gate says whether an access is behind a failure. That is a trip over the bus, so it is read only after a
// kernel has given up, or after a wait that no kernel has watched.
struct Caution {
  Fuse* fuse;
  u64* failure_seen;
  u64* unwatched;  // null to read the gate in any case
  u64* survived;   // its value when the gate was last found open

  __device__ bool is_sound() const {
    const u64 mark = unwatched ? load(unwatched) : 1, seen = load(failure_seen), known = load(survived);
    if (!seen && mark != 1 && mark == known) return true;
    if (load(&fuse->gate)) return false;
    return store(survived, mark), true;
  }

  __device__ void blow(u64 why) const { sw_detail::blow(fuse, failure_seen, why); }
};

struct Remote {
  char* data;
  u64 len;
  u64* door;  // the counters begin 128 bytes after it
  u64* mirrors;
  Caution caution;
  u64 signals, flags;
};

struct Region {
  u64* counters;
  const u64* tallies;  // for each signal, what CPUs have added and what they have taken
  u64* claims;
  Fuse* fuse;
  u64* failure_seen;
  u64 patience;  // in nanoseconds, or zero
  u64 signals, unused;
};

// One thread's place in the line for a signal.
struct Ticket {
  const Region& region;
  u64 signal, take, last;
  ulonglong2 tallies;

  __device__ Ticket(const Region& region, u64 signal, u64 take) : region(region), signal(signal), take(take) {
    last = atomicAdd(region.claims + signal, take) + take;
    fence(true);
    tallies = load_two(region.tallies + 2 * signal);
  }

  __device__ bool is_due() const { return acquire(region.counters + signal) + tallies.x >= tallies.y + last; }

  __device__ bool give_up(u64 why) const {
    add_on_host(region.claims + signal, 0 - take);
    fence(true);
    return blow(region.fuse, region.failure_seen, why), false;
  }

  // A look at the host holds up a signal that a kernel gives meanwhile, so they are few unless CPUs give signals too.
  template <class Parked>
  __device__ bool await(const Parked& parked) {
    for (u64 began = 0, looked = 0;;) {
#pragma unroll 1
      for (u32 polls = tallies.x ? 1 : 128; polls; polls--)
        if (is_due()) return tallies.x ? fence(true), true : true;
      const u64 now = nanoseconds();
      if (!began) parked(), began = looked = now;
      u64 gate = 0;
      if (now - looked > kNanosecondsBetweenGates) {
        looked = now, gate = acquire(&region.fuse->gate);
        store(&region.fuse->parked, last << 16 | signal);
        // One ahead of it may have left the line.
        last = min(last, load(region.claims + signal));
      }
      tallies = load_two(region.tallies + 2 * signal);
      if (gate & kFailed || (gate & kEnded && !is_due())) return give_up(kStarved);
      if (region.patience && now - began > region.patience && !is_due()) return give_up(kLate);
    }
  }
};

template <class Private, class Handle>
__device__ inline Private unwrap(const Handle& handle) {
  static_assert(sizeof(Private) == sizeof(Handle), "the handle is the structure");
  Private inside;
  memcpy(&inside, &handle, sizeof inside);
  return inside;
}

// `needs` is one permission, or none for a bare signal. `signal` is negative for no signal.
template <class Group>
__device__ inline int access(const Remote& remote, u64 needs, u64 offset, char* local, u64 len, long long signal) {
  const bool leads = Group::rank() == 0;
  const u64 misuse = needs & ~remote.flags                               ? (u64)kForbidden
                     : offset > remote.len || len > remote.len - offset  ? (u64)kOutOfBounds
                     : signal >= (long long)remote.signals               ? (u64)kNoSuchSignal
                                                                         : 0;
  if (misuse) {
    if (leads) remote.caution.blow(misuse);
    return Group::sync(), SW_DEVICE_INVALID;
  }
  Group::sync();
  const bool goes = Group::share(leads && enter(remote.door) & remote.caution.is_sound());
  if (goes && needs == kMayWrite) copy<Group>(local, remote.data + offset, len);
  if (goes && needs == kMayRead) copy<Group>(remote.data + offset, local, len);
  Group::sync();
  if (leads) {
    fence(remote.flags & kIsFar);
    if (goes && signal >= 0) give_signal(remote.door + 16 + signal, remote.mirrors + signal);
    leave(remote.door);
    if (!goes) remote.caution.blow(kStarved);
  }
  return goes ? 0 : SW_DEVICE_FAILED;
}

template <class Group>
__device__ inline int wait_signal(const Region& region, u32 signal, u64 take) {
  const bool leads = Group::rank() == 0, exists = signal < region.signals;
  if (leads && !exists) blow(region.fuse, region.failure_seen, kNoSuchSignal);
  const bool came = Group::share(leads && exists && Ticket(region, signal, take).await([] {}));
  return came ? 0 : exists ? SW_DEVICE_FAILED : SW_DEVICE_INVALID;
}

}  // namespace sw_detail

#define SW_REGION_ACCESS(Group, ...) \
  sw_detail::access<sw_detail::Group>(sw_detail::unwrap<sw_detail::Remote>(remote), __VA_ARGS__)

#define SW_REGION_FORMS(form, Group)                                                                              \
  /* Copies bytes that the calling threads have written, or have seen written, to `offset` in the region. */      \
  __device__ inline int sw_put_##form(const sw_remote_handle& remote, const void* data, unsigned long long nbytes, \
                                      unsigned long long offset) {                                                \
    return SW_REGION_ACCESS(Group, sw_detail::kMayWrite, offset, (char*)data, nbytes, -1);                        \
  }                                                                                                               \
  /* The same, and then adds one to a signal. */                                                                  \
  __device__ inline int sw_put_signal_##form(const sw_remote_handle& remote, const void* data,                    \
                                             unsigned long long nbytes, unsigned long long offset,                \
                                             unsigned signal) {                                                   \
    return SW_REGION_ACCESS(Group, sw_detail::kMayWrite, offset, (char*)data, nbytes, signal);                    \
  }                                                                                                               \
  /* Adds one to a signal, after the calling threads' earlier puts. */                                            \
  __device__ inline int sw_signal_##form(const sw_remote_handle& remote, unsigned signal) {                       \
    return SW_REGION_ACCESS(Group, 0, 0, nullptr, 0, signal);                                                     \
  }                                                                                                               \
  /* Copies bytes from `offset` in the region. */                                                                 \
  __device__ inline int sw_get_##form(const sw_remote_handle& remote, void* into, unsigned long long nbytes,      \
                                      unsigned long long offset) {                                                \
    return SW_REGION_ACCESS(Group, sw_detail::kMayRead, offset, (char*)into, nbytes, -1);                         \
  }                                                                                                               \
  /* Waits until a signal of the rank's own region has been given `take` times, and consumes those. */            \
  __device__ inline int sw_wait_signal_##form(const sw_region_handle& region, unsigned signal, unsigned take) {   \
    return sw_detail::wait_signal<sw_detail::Group>(sw_detail::unwrap<sw_detail::Region>(region), signal, take);  \
  }

SW_REGION_FORMS(thread, Thread)
SW_REGION_FORMS(warp, Warp)
SW_REGION_FORMS(block, Block)
#undef SW_REGION_FORMS
#undef SW_REGION_ACCESS

#endif
