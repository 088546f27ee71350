// Kernels of the conformance suite. Each one ends by its own clock, whatever becomes of the host.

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
