// Exact histograms of many tensors in one launch. The bin of a value is its float32 bits >> 15.
//
// All 131,072 bins would not fit in shared memory, but a tensor uses few of its 512 rows (a sign and an
// exponent, 256 bins each). So a block hands out its shared rows to the exponents it meets, first come first
// served. Zeros, masks, infinities and tiny values then cost no more than anything else.
// FP16 has few enough bins for each to have a place of its own, on GPUs with the room.
// This file includes no header, so that NVRTC compiles it without the CUDA toolkit.

constexpr int ROW = 256;
constexpr int ROWS = 512;
constexpr int BINS = ROWS * ROW;
constexpr unsigned int ALL_LANES = ~0u;

// Entries of `Shared::offset` that are not offsets.
constexpr int UNSEEN = 1 << 28;
constexpr int PENDING = UNSEEN + 1;
constexpr int NO_ROOM = UNSEEN + 2;
constexpr int BIAS = BINS * 4;  // Keeps real offsets positive, so that the bit of UNSEEN is clear in them.

// An FP16 value's place: its bits if it is subnormal, or else those without the two that its bin ignores.
constexpr int SUBNORMALS = 1024;
constexpr int PLACES_A_SIGN = 0x8000 / 4 + SUBNORMALS * 3 / 4;
constexpr unsigned int BOTH_HALVES = 0x00010001;
#define HALVES_HAVE_PLACES (__CUDA_ARCH__ >= 800)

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

static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ float widen(float value) { return value; }
__device__ float widen(double value) { return (float)value; }
__device__ float widen(unsigned short half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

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
    template <typename Value>
    __device__ void add_one(Value value, bool present) {
        widen_range(widen(value));
        const unsigned int bits = canonical(widen(value));
        add_carefully(bits, offset_of(bits >> 23), present);
    }

    template <typename Value, int N>
    __device__ void add(const Value (&narrow)[N]) {
        unsigned int bits[N];
        int offsets[N], any = 0;
#pragma unroll
        for (int i = 0; i < N; i++) {
            widen_range(widen(narrow[i]));
            bits[i] = canonical(widen(narrow[i]));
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

#if HALVES_HAVE_PLACES
static_assert(SHARED_ROWS * ROW >= 2 * PLACES_A_SIGN);

// Works on two values at once.
struct HalfCounter {
    Counter& wide;
    unsigned int one, low = 0x7c00 * BOTH_HALVES, high = 0xfc00 * BOTH_HALVES;

    __device__ unsigned int places_of(unsigned int pair) {
        unsigned int finite, places;
        asm("fma.rn.f16x2 %0, %1, %2, %1;" : "=r"(finite) : "r"(pair), "r"(0));
        asm("min.f16x2 %0, %0, %1;" : "+r"(low) : "r"(finite));
        asm("max.f16x2 %0, %0, %1;" : "+r"(high) : "r"(finite));
        asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(one));
        const unsigned int coarse = (pair >> 2 & 0x1fff * BOTH_HALVES) + SUBNORMALS * 3 / 4 * BOTH_HALVES;
        // As FP16 numbers, these bits are in the order that they have as integers.
        asm("min.f16x2 %0, %1, %2;" : "=r"(places) : "r"(pair & 0x7fff * BOTH_HALVES), "r"(coarse));
        return places + (pair >> 15 & BOTH_HALVES) * PLACES_A_SIGN;
    }

    __device__ void add_one(unsigned short value, bool present) {
        const unsigned int place = places_of(value * BOTH_HALVES) >> 16;
        if (present) atomicAdd(&wide.shared.counts[place], 1u);
    }

    __device__ void add(const unsigned short (&values)[8]) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const unsigned int places = places_of(((const unsigned int*)values)[i]);
            atomicAdd(&wide.shared.counts[places & 0xffff], 1u);
            atomicAdd(&wide.shared.counts[places >> 16], 1u);
        }
    }

    // Every thread of a block calls this together.
    __device__ void hand_over() {
        wide.low = fminf(widen((unsigned short)low), widen((unsigned short)(low >> 16)));
        wide.high = fmaxf(widen((unsigned short)high), widen((unsigned short)(high >> 16)));
        __syncthreads();
        for (int i = threadIdx.x; i < 2 * PLACES_A_SIGN; i += THREADS) {
            if (unsigned long long total = wide.shared.counts[i]) {
                const int place = i % PLACES_A_SIGN, magnitude = max(place, 4 * place - 3 * SUBNORMALS);
                const float value = widen((unsigned short)(i / PLACES_A_SIGN << 15 | magnitude));
                atomicAdd(&wide.histogram[wide.canonical(value) >> 15], total);
                wide.shared.counts[i] = 0;
            }
        }
    }
};
#endif

template <typename Value, typename AnyCounter>
__device__ void count_tiles(AnyCounter& counter, const Segment& segment, unsigned int first, unsigned int end) {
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
        for (int load = 0; load < LOADS; load++) counter.add(loaded[load].values);
    }
    if (whole_end < end) {
#pragma unroll 1
        for (auto start = (unsigned long long)whole_end * PER_TILE; start < segment.values; start += THREADS) {
            const auto index = start + threadIdx.x;
            const Value value = ((const Value*)segment.data)[min(index, segment.values - 1)];
            counter.add_one(value, index < segment.values);
        }
    }
}

__device__ void count_halves(Counter& counter, const Segment& segment, unsigned int first, unsigned int end) {
#if HALVES_HAVE_PLACES
    HalfCounter halves{counter, (unsigned int)counter.one * 0x3c00 * BOTH_HALVES};
    count_tiles<unsigned short>(halves, segment, first, end);
    halves.hand_over();
#else
    count_tiles<unsigned short>(counter, segment, first, end);
#endif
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
    extern __shared__ Shared dynamic[];
    Shared& shared = dynamic[0];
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
        else if (segment.kind == FLOAT16) count_halves(counter, segment, tile - start, stop - start);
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
