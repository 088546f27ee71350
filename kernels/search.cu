// Kernels of the runner's tests. Each is launched as one block, and ends by its own clock at the latest.

typedef unsigned long long u64;

// The same as `Hold` in the tests.
struct Hold {
    u64 nanoseconds;
    // It ends early once this word, unless it is null, has the awaited value.
    const volatile u64* watched;
    u64 awaited;
    const volatile unsigned* quit;
};

// The same as `Entry` and its constants in the tests.
struct Entry {
    u64 start, end, ending, wrong;
};
enum { ELAPSED = 1, SEEN = 2, QUIT = 3 };

static __device__ u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

static __device__ void linger(Hold hold, Entry* entry) {
    if (threadIdx.x == 0) {
        u64 start = now(), ending = 0;
        for (; !ending; __nanosleep(10000)) {
            if (now() - start > hold.nanoseconds) ending = ELAPSED;
            if (hold.watched && *hold.watched == hold.awaited) ending = SEEN;
            if (*hold.quit) ending = QUIT;
        }
        entry->start = start;
        entry->end = now();
        entry->ending = ending;
    }
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(1024) invert(const u64* in, u64* out, u64 len, Hold hold, Entry* entry) {
    linger(hold, entry);
    for (u64 i = threadIdx.x; i < len; i += blockDim.x) out[i] = ~in[i];
}

// Gives the place, counted from 1, of the word that is wanted, or else 0. Word i should be that of `first + i`.
extern "C" __global__ void __launch_bounds__(1024)
    find(const u64* in, u64* place, u64 len, Hold hold, Entry* entry, u64 first, u64 wanted) {
    if (threadIdx.x == 0) *place = 0;
    linger(hold, entry);
    for (u64 i = threadIdx.x; i < len; i += blockDim.x) {
        if (in[i] == wanted) *place = first + i + 1;
        if (in[i] != ~(first + i)) atomicAdd(&entry->wrong, 1ull);
    }
}

extern "C" __global__ void __launch_bounds__(1024)
    blend(const unsigned char* a, const unsigned char* b, unsigned char* out, u64 len, unsigned char salt) {
    for (u64 i = threadIdx.x; i < len; i += blockDim.x) out[i] = 3 * a[i] + (b[i] ^ salt);
}
