// Exact histograms of many tensors in one launch. The bin of a value is its float32 bits >> 15.
//
// All 131,072 bins would not fit in shared memory, but a tensor uses few of its 512 rows (a sign and an
// exponent, 256 bins each). So a block hands out its shared rows to the exponents it meets, first come first
// served. Zeros, masks, infinities and tiny values then cost no more than anything else.
// This file includes no header, so that NVRTC compiles it without the CUDA toolkit.

constexpr int ROW = 256;
constexpr int ROWS = 512;
constexpr int BINS = ROWS * ROW;
constexpr int SHARED_ROWS = 45;  // With the index, just under the 48 KiB that every GPU has.
constexpr unsigned int ALL_LANES = ~0u;

// Entries of `Shared::offset` that are not offsets.
constexpr int UNSEEN = 1 << 28;
constexpr int PENDING = UNSEEN + 1;
constexpr int NO_ROOM = UNSEEN + 2;
constexpr int BIAS = BINS * 4;  // Keeps real offsets positive, so that the bit of UNSEEN is clear in them.

enum Kind { FLOAT32, FLOAT16, FLOAT64 };

struct Segment {
    const uint4* data;  // Aligned to 16 bytes.
    unsigned long long values;
    unsigned int end_tile;  // Counting the tiles of the segments before this one.
    unsigned short tensor;
    unsigned short kind;
};

struct Segments {
    Segment at[MAX_SEGMENTS];
};

struct Shared {
    unsigned int counts[SHARED_ROWS * ROW];
    int offset[ROWS];  // Added to 4 * bin, it gives BIAS + the byte at which `counts` holds that bin.
    unsigned short row_in[SHARED_ROWS];
    int rows_used;
};

struct Counter {
    Shared& shared;
    unsigned long long* histogram;
    float one;  // Unknown to the compiler, which would drop a multiplication by 1.
    float low, high;

    // Multiplying turns every NaN into 0x7fffffff and keeps all else as it is.
    __device__ unsigned int canonical(float value) const { return __float_as_uint(__fmul_rn(value, one)); }

    __device__ void widen_range(float value) {
        float finite = __fmaf_rn(value, 0.0f, value);  // NaN for an infinity, and fminf ignores NaN.
        low = fminf(low, finite);
        high = fmaxf(high, finite);
    }

    __device__ void add_shared(unsigned int bits, int offset) {
        atomicAdd((unsigned int*)((char*)shared.counts + (offset + (int)(bits >> 15) * 4 - BIAS)), 1u);
    }

    // Negative rows are shuffled, or each would share a memory bank with the positive row of its exponent.
    __device__ int* entry_of(unsigned int row) const { return &shared.offset[row ^ (row >> 4 & 16)]; }

    __device__ int offset_of(unsigned int row) const { return *(volatile int*)entry_of(row); }

    // One lane at a time, since a warp whose lanes wait for each other stays split, and six times slower.
    __device__ int claim_rows(unsigned int row, int offset) {
        while (unsigned int waiting = __ballot_sync(ALL_LANES, offset == UNSEEN || offset == PENDING)) {
            if (threadIdx.x % 32 == __ffs(waiting) - 1 &&
                atomicCAS(entry_of(row), UNSEEN, PENDING) == UNSEEN) {
                int place = atomicAdd(&shared.rows_used, 1);
                if (place < SHARED_ROWS) shared.row_in[place] = row;
                atomicExch(entry_of(row), place < SHARED_ROWS ? BIAS + (place - (int)row) * ROW * 4 : NO_ROOM);
            }
            __syncwarp();
            offset = offset_of(row);
        }
        return offset;
    }

    __device__ void add_carefully(unsigned int bits, int offset, bool present) {
        offset = claim_rows(bits >> 23, offset);
        if (present && offset != NO_ROOM) add_shared(bits, offset);
        if (present && offset == NO_ROOM) atomicAdd(&histogram[bits >> 15], 1ull);
    }

    // Every lane of a warp calls these together.
    __device__ void add_one(float value, bool present) {
        widen_range(value);
        const unsigned int bits = canonical(value);
        add_carefully(bits, offset_of(bits >> 23), present);
    }

    template <int N>
    __device__ void add(const float (&values)[N]) {
        unsigned int bits[N];
        int offsets[N], any = 0;
#pragma unroll
        for (int i = 0; i < N; i++) {
            widen_range(values[i]);
            bits[i] = canonical(values[i]);
            any |= offsets[i] = offset_of(bits[i] >> 23);
        }
        if (__any_sync(ALL_LANES, any & UNSEEN)) {
#pragma unroll
            for (int i = 0; i < N; i++) add_carefully(bits[i], offsets[i], true);
        } else {
#pragma unroll
            for (int i = 0; i < N; i++) add_shared(bits[i], offsets[i]);
        }
    }
};

__device__ float widen(float value) { return value; }
__device__ float widen(double value) { return (float)value; }
__device__ float widen(unsigned short half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

template <typename Value>
__device__ void count_tiles(Counter& counter, const Segment& segment, unsigned int first, unsigned int end) {
    constexpr int PER_LOAD = 16 / sizeof(Value);
    constexpr int PER_TILE = PER_LOAD * LOADS * THREADS;
    const unsigned int whole_end = min((unsigned long long)end, segment.values / PER_TILE);
    for (unsigned int tile = first; tile < whole_end; tile++) {
        union {
            uint4 raw;
            Value values[PER_LOAD];
        } loaded[LOADS];
        const uint4* source = segment.data + (unsigned long long)tile * LOADS * THREADS + threadIdx.x;
#pragma unroll
        for (int load = 0; load < LOADS; load++) loaded[load].raw = __ldcs(source + load * THREADS);
#pragma unroll
        for (int load = 0; load < LOADS; load++) {
            float values[PER_LOAD];
#pragma unroll
            for (int i = 0; i < PER_LOAD; i++) values[i] = widen(loaded[load].values[i]);
            counter.add(values);
        }
    }
    if (whole_end < end) {
#pragma unroll 1
        for (auto start = (unsigned long long)whole_end * PER_TILE; start < segment.values; start += THREADS) {
            const auto index = start + threadIdx.x;
            const Value value = ((const Value*)segment.data)[min(index, segment.values - 1)];
            counter.add_one(widen(value), index < segment.values);
        }
    }
}

// Unsigned integers that are ordered as the floats are, and are all above the 0 that stands for "none".
__device__ unsigned int rank(float value) {
    unsigned int bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// `extremes` holds rank(-min) and rank(max) for each tensor.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
count(const __grid_constant__ Segments segments, unsigned int tiles, float one, unsigned long long* histograms,
      unsigned int* extremes) {
    __shared__ Shared shared;
    unsigned int tile = (unsigned long long)tiles * blockIdx.x / gridDim.x;
    const unsigned int end = (unsigned long long)tiles * (blockIdx.x + 1) / gridDim.x;
    for (int i = threadIdx.x; i < SHARED_ROWS * ROW; i += THREADS) shared.counts[i] = 0;

    for (int index = 0; tile < end; index++) {
        const Segment& segment = segments.at[index];
        if (segment.end_tile <= tile) continue;
        const unsigned int start = index ? segments.at[index - 1].end_tile : 0;
        const unsigned int stop = min(end, segment.end_tile);
        for (int i = threadIdx.x; i < ROWS; i += THREADS) shared.offset[i] = UNSEEN;
        if (threadIdx.x == 0) shared.rows_used = 0;
        __syncthreads();

        const float infinity = __uint_as_float(0x7f800000u);
        Counter counter{shared, histograms + (size_t)segment.tensor * BINS, one, infinity, -infinity};
        if (segment.kind == FLOAT32) count_tiles<float>(counter, segment, tile - start, stop - start);
        else if (segment.kind == FLOAT16) count_tiles<unsigned short>(counter, segment, tile - start, stop - start);
        else count_tiles<double>(counter, segment, tile - start, stop - start);
        __syncthreads();

        for (int i = threadIdx.x; i < min(shared.rows_used, SHARED_ROWS) * ROW; i += THREADS) {
            if (unsigned long long total = shared.counts[i]) {
                atomicAdd(&counter.histogram[shared.row_in[i / ROW] * ROW + i % ROW], total);
                shared.counts[i] = 0;
            }
        }
        for (int distance = 16; distance; distance /= 2) {
            counter.low = fminf(counter.low, __shfl_xor_sync(ALL_LANES, counter.low, distance));
            counter.high = fmaxf(counter.high, __shfl_xor_sync(ALL_LANES, counter.high, distance));
        }
        if (threadIdx.x % 32 == 0) {
            atomicMax(&extremes[2 * segment.tensor], rank(-counter.low));
            atomicMax(&extremes[2 * segment.tensor + 1], rank(counter.high));
        }
        __syncthreads();
        tile = stop;
    }
}

// One block for each row of every histogram.
extern "C" __global__ void find_rows(const unsigned long long* histograms, unsigned short* occupied) {
    int count = __syncthreads_count(histograms[(size_t)blockIdx.x * ROW + threadIdx.x] != 0);
    if (threadIdx.x == 0) occupied[blockIdx.x] = count;
}

// One block for each listed row: move its occupied bins, in order, to the place given, and clear them.
extern "C" __global__ void drain_rows(unsigned long long* histograms, const uint2* rows_and_places, int* bins,
                                      unsigned long long* counts) {
    __shared__ int in_warp[ROW / 32];
    const uint2 row = rows_and_places[blockIdx.x];
    unsigned long long* counter = &histograms[(size_t)row.x * ROW + threadIdx.x];
    const unsigned long long count = *counter;
    const unsigned int occupied = __ballot_sync(ALL_LANES, count != 0);
    if (threadIdx.x % 32 == 0) in_warp[threadIdx.x / 32] = __popc(occupied);
    __syncthreads();
    if (!count) return;
    unsigned int place = row.y + __popc(occupied & ((1u << threadIdx.x % 32) - 1));
    for (int warp = 0; warp < threadIdx.x / 32; warp++) place += in_warp[warp];
    bins[place] = row.x % ROWS * ROW + threadIdx.x;
    counts[place] = count;
    *counter = 0;
}
