// Products with quantised weights. A weight is (level - zero) * scale, and each group of an
// output's inputs has a scale and a zero of its own.

constexpr uint32_t GROUP = 32;

struct Transform {
    const uint16_t* x;
    const float* factors;  // What each of 64 values is first multiplied by.
    uint16_t* out;
    uint32_t width;
};

// The Walsh-Hadamard transform. A warp takes 64 values of the row `blockIdx.x`.
template <class T>
DEVICE void transform(const Transform& a) {
    const uint32_t lane = threadIdx.x % WARP, first = 2 * (blockIdx.y * blockDim.x + threadIdx.x - lane);
    if (first >= a.width) return;
    const size_t at = (size_t)blockIdx.x * a.width + first + lane;
    const float low = T::widen(a.x[at]) * a.factors[lane], high = T::widen(a.x[at + WARP]) * a.factors[lane + WARP];
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        float value = half ? low - high : low + high;
#pragma unroll
        for (uint32_t span = 1; span < WARP; span *= 2) {
            value = from_lane(value, lane ^ span) + (lane & span ? -value : value);
        }
        a.out[at + half * WARP] = T::narrow(value);
    }
}

struct Levels {
    const uint4* levels;    // Row by row, from the lowest bits up.
    const uint32_t* grids;  // For each group, its scale and then its zero, in f16.
    uint32_t outputs;
    uint32_t groups;
};

// One group of one output. Outside the matrix its weights are 0.
template <class T, uint32_t BITS>
struct Group {
    uint32_t words[BITS] = {};
    float scale = 0.f, offset = 0.f;

    DEVICE Group(const Levels& matrix, uint32_t output, uint32_t group) {
        if (output >= matrix.outputs || group >= matrix.groups) return;
        const size_t index = (size_t)output * matrix.groups + group;
#pragma unroll
        for (uint32_t part = 0; part < BITS; part += 4) {
            const uint4 four = matrix.levels[(index * BITS + part) / 4];
            words[part] = four.x, words[part + 1] = four.y, words[part + 2] = four.z, words[part + 3] = four.w;
        }
        const uint32_t grid = matrix.grids[index];
        scale = F16::widen(grid);
        offset = -scale * F16::widen(grid >> 16);
    }

    DEVICE uint32_t weight(uint32_t index) const {
        const uint32_t level = words[index * BITS / 32] >> index * BITS % 32 & ((1 << BITS) - 1);
        // Put in the low bits of 2^23, a level is a float without the slow conversion.
        return T::narrow((__uint_as_float(0x4b000000 | level) - 8388608.f) * scale + offset);
    }

    DEVICE uint32_t pair(uint32_t index) const { return weight(2 * index) | weight(2 * index + 1) << 16; }
};

struct Expand {
    Levels matrix;
    uint4* out;
};

// Writes the weights in 16 bits. A thread takes one group of the output `blockIdx.x`.
template <class T, uint32_t BITS>
DEVICE void expand(const Expand& a) {
    const uint32_t index = blockIdx.y * blockDim.x + threadIdx.x;
    if (index >= a.matrix.groups) return;
    const Group<T, BITS> group(a.matrix, blockIdx.x, index);
    uint4* out = a.out + ((size_t)blockIdx.x * a.matrix.groups + index) * 4;
#pragma unroll
    for (uint32_t at = 0; at < GROUP / 2; at += 4) {
        out[at / 4] = {group.pair(at), group.pair(at + 1), group.pair(at + 2), group.pair(at + 3)};
    }
}

struct Project {
    Levels matrix;
    const uint4* x;
    uint16_t* out;
    uint32_t rows;
};

constexpr uint32_t PROJECT_WARPS = 8, PROJECT_TILES = 4;

// `out = x · weightsᵀ`, straight from the levels. A block takes 16 outputs and 4 tiles of 8 rows,
// and its warps share the groups. A sum's order is free, so a lane feeds the tensor cores one
// whole group of each side, which it can read in few pieces.
template <class T, uint32_t BITS>
DEVICE void project(const Project& a) {
    __shared__ float by_warp[PROJECT_WARPS][PROJECT_TILES * 4][WARP];
    const uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, groups = a.matrix.groups;
    const uint32_t first_output = 16 * blockIdx.x, first_row = 8 * PROJECT_TILES * blockIdx.y;
    float sums[PROJECT_TILES][4] = {};
    for (uint32_t first = 4 * warp; first < groups; first += 4 * PROJECT_WARPS) {
        const uint32_t group = first + lane % 4, output = first_output + lane / 4;
        const Group<T, BITS> upper(a.matrix, output, group), lower(a.matrix, output + 8, group);
#pragma unroll
        for (uint32_t at = 0; at < GROUP / 2; at += 4) {
            const uint32_t front[4] = {upper.pair(at), lower.pair(at), upper.pair(at + 1), lower.pair(at + 1)};
            const uint32_t back[4] = {upper.pair(at + 2), lower.pair(at + 2), upper.pair(at + 3), lower.pair(at + 3)};
#pragma unroll
            for (uint32_t tile = 0; tile < PROJECT_TILES; tile++) {
                if (first_row + 8 * tile >= a.rows) break;
                const uint32_t row = first_row + 8 * tile + lane / 4;
                uint4 x = {0, 0, 0, 0};
                if (row < a.rows && group < groups) x = a.x[((size_t)row * groups + group) * 4 + at / 4];
                T::multiply(sums[tile], front, x.x, x.y);
                T::multiply(sums[tile], back, x.z, x.w);
            }
        }
    }
#pragma unroll
    for (uint32_t sum = 0; sum < PROJECT_TILES * 4; sum++) by_warp[warp][sum][lane] = sums[sum / 4][sum % 4];
    __syncthreads();
    for (uint32_t sum = warp; sum < PROJECT_TILES * 4; sum += PROJECT_WARPS) {
        float total = 0.f;
        for (uint32_t other = 0; other < PROJECT_WARPS; other++) total += by_warp[other][sum][lane];
        const uint32_t output = first_output + lane / 4 + sum % 4 / 2 * 8;
        const uint32_t row = first_row + sum / 4 * 8 + lane % 4 * 2 + sum % 2;
        if (output < a.matrix.outputs && row < a.rows) a.out[(size_t)row * a.matrix.outputs + output] = T::narrow(total);
    }
}
