// Kernels of the conformance suite. Each one ends by its own clock, whatever becomes of the host, or waits only
// through the device header.
#include "streamwire_region.cuh"

typedef unsigned int u32;
typedef unsigned long long u64;

static __device__ u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

static __device__ void linger(u64 nanoseconds) {
    for (u64 start = now(); now() - start < nanoseconds;) __nanosleep(1000);
}

// The same bytes as `pattern` in the suite.
static __device__ unsigned char pattern(u64 index, u32 seed) {
    return (((u32)index + seed * 0x9e3779b9u) * 0x85ebca6bu) >> 24;
}

// Keeps its blocks resident until the host sets gate[0]. It sets gate[1] if its time runs out first, and each
// block sets a word after those when it starts.
extern "C" __global__ void __launch_bounds__(1024, 2) hold(volatile u32* gate, u64 nanoseconds) {
    if (threadIdx.x == 0) {
        gate[2 + blockIdx.x] = 1;
        for (u64 start = now(); !gate[0]; __nanosleep(20000)) {
            if (now() - start > nanoseconds) {
                gate[1] = 1;
                break;
            }
        }
    }
    __syncthreads();
}

extern "C" __global__ void fill(unsigned char* data, u64 len, u32 seed, u64 delay) {
    linger(delay);
    for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < len; i += gridDim.x * blockDim.x) {
        data[i] = pattern(i, seed);
    }
}

// Counts the bytes that are not the pattern's.
extern "C" __global__ void verify(const unsigned char* data, u64 len, u32 seed, u64 delay, u32* wrong) {
    linger(delay);
    for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < len; i += gridDim.x * blockDim.x) {
        if (data[i] != pattern(i, seed)) atomicAdd(wrong, 1);
    }
}

// For graphs, whose arguments are frozen: one block each, which takes the next seed from a counter.
static __device__ u32 next_seed(u32* counter) {
    const u32 seed = *counter + 1;
    __syncthreads();
    if (threadIdx.x == 0) *counter = seed;
    return seed;
}

extern "C" __global__ void fill_next(unsigned char* data, u64 len, u32* counter) {
    const u32 seed = next_seed(counter);
    for (u64 i = threadIdx.x; i < len; i += blockDim.x) data[i] = pattern(i, seed);
}

// Counts the wrong bytes in counter[1].
extern "C" __global__ void verify_next(const unsigned char* data, u64 len, u32* counter) {
    const u32 seed = next_seed(counter);
    for (u64 i = threadIdx.x; i < len; i += blockDim.x) {
        if (data[i] != pattern(i, seed)) atomicAdd(counter + 1, 1);
    }
}

// Has each thread, warp or block (`width` is 1, 32 or 256) take its share of the partitions, from the last one down.
template <class Body>
static __device__ void for_partitions(const sw_device_handle& handle, u32 width, Body body) {
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, count = sw_partitions(handle);
    for (u32 index = thread / width; index < count; index += gridDim.x * blockDim.x / width) {
        const u32 partition = count - 1 - index;
        const u64 len = sw_partition_bytes(handle);
        body(partition, (unsigned char*)sw_partition(handle, partition), partition * len, len, thread % width);
    }
}

// tally[0] is added to the seed, tally[1] counts wrong bytes, and tally[2] calls that have failed.
extern "C" __global__ void produce(sw_device_handle handle, u32 width, u32 seed, u32* tally) {
    seed += tally[0];
    for_partitions(handle, width, [&](u32 partition, unsigned char* data, u64 offset, u64 len, u32 lane) {
        for (u64 i = lane; i < len; i += width) data[i] = pattern(offset + i, seed);
        const int result = width == 1    ? sw_pready_thread(handle, partition)
                           : width == 32 ? sw_pready_warp(handle, partition)
                                         : sw_pready_block(handle, partition);
        if (result != 0 && lane == 0) atomicAdd(tally + 2, 1);
    });
}

// Checks each partition when it has arrived, and then inverts it. Odd partitions are polled for.
extern "C" __global__ void consume(sw_device_handle handle, u32 width, u32 seed, u32* tally) {
    seed += tally[0];
    for_partitions(handle, width, [&](u32 partition, unsigned char* data, u64 offset, u64 len, u32 lane) {
        int result = 0;
        while (partition % 2 && !result) {
            result = width == 1    ? sw_parrived_thread(handle, partition)
                     : width == 32 ? sw_parrived_warp(handle, partition)
                                   : sw_parrived_block(handle, partition);
        }
        if (result >= 0) {
            result = width == 1    ? sw_pwait_thread(handle, partition)
                     : width == 32 ? sw_pwait_warp(handle, partition)
                                   : sw_pwait_block(handle, partition);
        }
        if (result != 0 && lane == 0) atomicAdd(tally + 2, 1);
        for (u64 i = lane; result == 0 && i < len; i += width) {
            if (data[i] != pattern(offset + i, seed)) atomicAdd(tally + 1, 1);
            data[i] = ~data[i];
        }
    });
}

// Marks partition 0 and then the one that `seed` names.
extern "C" __global__ void mark_two(sw_device_handle handle, u32, u32 seed, u32* tally) {
    if (blockIdx.x + threadIdx.x == 0)
        tally[2] = (sw_pready_thread(handle, 0) != 0) + (sw_pready_thread(handle, seed) == SW_DEVICE_INVALID);
}

#define BY_WIDTH(call, ...) \
    (width == 1 ? call##_thread(__VA_ARGS__) : width == 32 ? call##_warp(__VA_ARGS__) : call##_block(__VA_ARGS__))

// Each thread, warp or block has `len` bytes and a signal to itself. With the low bit of `acts` it puts its share of a
// pattern, gets that back and signals again. With the next it waits for the peer's share, which comes to `memory`.
// tally[0] counts wrong bytes, tally[1] groups that have failed, and tally[2] those whose call was invalid.
extern "C" __global__ void use_region(sw_remote_handle remote, sw_region_handle region, unsigned char* data,
                                  const unsigned char* memory, u64 len, u64 offset, u32 width, u32 acts, u32* tally) {
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, group = thread / width, lane = thread % width;
    const u64 start = group * len;
    const auto check = [&](const unsigned char* bytes) {
        for (u64 i = start + lane; i < start + len; i += width)
            if (bytes[i] != pattern(i, 9)) atomicAdd(tally, 1);
    };
    int result = 0;
    if (acts & 1) {
        for (u64 i = start + lane; i < start + len; i += width) data[i] = pattern(i, 9);
        result = BY_WIDTH(sw_put_signal, remote, data + start, len, start + offset, group);
        for (u64 i = start + lane; i < start + len; i += width) data[i] = 0;
        if (!result) result = BY_WIDTH(sw_get, remote, data + start, len, start + offset);
        if (!result) check(data), result = BY_WIDTH(sw_put, remote, data + start, len, start + offset);
        if (!result) result = BY_WIDTH(sw_signal, remote, group);
    }
    if (acts & 2 && !result && !(result = BY_WIDTH(sw_wait_signal, region, group, 1))) check(memory);
    if (result && lane == 0) atomicAdd(tally + (result == SW_DEVICE_FAILED ? 1 : 2), 1);
}
