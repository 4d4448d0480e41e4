// Attention for decoding, prefill and towers: one loop over sheets of keys, with a running softmax.
//
// The query heads that share a KV head are stacked as further rows, so each key is read once for
// all of them, and a decode step has rows to fill the tensor cores with.

constexpr uint32_t BLOCK_TOKENS = 32;
constexpr uint32_t SHEET = 64;  // Stacked queries in a task, and the most keys in one pass of the loop.
constexpr uint32_t ATTEND_THREADS = 128;

// Up to SHEET stacked queries of one sequence.
struct Task {
    uint32_t first_row;  // Where the sequence's new tokens start in the batch.
    uint32_t start;      // Of its stacked queries, the first and the end.
    uint32_t end;
    uint32_t seen;   // The keys that its first new token sees. If causal, each later one sees another.
    uint32_t table;  // Where its blocks start in `tables`.
};

struct Attend {
    const uint16_t* queries;
    const uint16_t* keys;
    const uint16_t* values;
    const Task* tasks;
    const uint32_t* tables;  // With none, it is a tower's: not causal, and keys are in the batch's rows.
    uint16_t* out;
    float* partial;  // If the keys are split: `[splits, rows, heads, head_dim + 1]`, for `merge`.
    uint32_t rows;
    uint32_t query_stride;
    uint32_t key_stride;
    uint32_t group;
    uint32_t head_dim;
    uint32_t aligned;  // Whether every head starts at a multiple of 16 bytes.
    float scale;       // With the factor that makes the softmax's base 2.
};

// Starts to fill a sheet's first `count` rows from `source(row)`. The rest becomes zero, since a
// weight of zero would not hide a stray NaN.
template <uint32_t ROWS, uint32_t STRIDE, class Source>
DEVICE void fetch(uint16_t (*sheet)[STRIDE], const Attend& a, uint32_t count, Source source) {
    constexpr uint32_t VECTORS = STRIDE / 8 - 1;
    for (uint32_t vector = threadIdx.x; vector < ROWS * VECTORS; vector += ATTEND_THREADS) {
        const uint32_t row = vector / VECTORS, column = vector % VECTORS * 8;
        uint16_t* to = &sheet[row][column];
        if (row >= count || column >= a.head_dim) {
            *(uint4*)to = uint4{0, 0, 0, 0};
        } else if (a.aligned) {
            start_copy(to, source(row) + column);
        } else {
            for (uint32_t i = 0; i < 8; i++) to[i] = column + i < a.head_dim ? source(row)[column + i] : 0;
        }
    }
}

DEVICE void await_sheet() {
    finish_copies();
    __syncthreads();
}

// The grid is tasks x KV heads x splits. A warp takes 16 queries. Of each 16 x 8 result, a lane
// holds two neighbouring columns in two rows that are 8 apart. Heads are padded to WIDTH.
template <class T, uint32_t WIDTH>
DEVICE void attend(const Attend& a) {
    // Whole sheets of the widest heads would not fit a block's 48 KB of shared memory.
    constexpr uint32_t KEYS = WIDTH > 128 ? SHEET / 2 : SHEET;
    // The 8 spare columns spread a matrix's rows over the banks.
    __shared__ __align__(16) uint16_t sheets[2 * KEYS][WIDTH + 8];
    const auto keys = sheets, values = sheets + KEYS;
    const Task task = a.tasks[blockIdx.x];
    if (task.start == task.end) return;
    const uint32_t lane = threadIdx.x % WARP, warp_row = threadIdx.x / WARP * 16;
    const bool has_queries = task.start + warp_row < task.end;

    const auto row_of = [&](uint32_t stacked) { return (size_t)task.first_row + stacked / a.group; };
    const auto head_of = [&](uint32_t stacked) { return blockIdx.y * a.group + stacked % a.group; };
    const auto seen_by = [&](uint32_t stacked) { return task.seen + (a.tables ? stacked / a.group : 0); };
    const uint32_t context = seen_by(task.end - 1);
    const uint32_t share = ((context + SHEET - 1) / SHEET + gridDim.z - 1) / gridDim.z * SHEET;
    const uint32_t begin = blockIdx.z * share, end = lesser(begin + share, context);
    const auto fetch_from = [&](uint16_t(*sheet)[WIDTH + 8], const uint16_t* plane, uint32_t first) {
        fetch<KEYS>(sheet, a, end - first, [&](uint32_t row) {
            const uint32_t key = first + row;
            const size_t slot = a.tables ? a.tables[task.table + key / BLOCK_TOKENS] * BLOCK_TOKENS + key % BLOCK_TOKENS
                                         : task.first_row + key;
            return plane + slot * a.key_stride + blockIdx.y * a.head_dim;
        });
    };

    // The queries pass through shared memory on their way to registers. Keys load beside them if both fit.
    const auto staged = sheets + 2 * KEYS - SHEET;
    fetch<SHEET>(staged, a, task.end - task.start, [&](uint32_t row) {
        return a.queries + row_of(task.start + row) * a.query_stride + head_of(task.start + row) * a.head_dim;
    });
    if (KEYS == SHEET && begin < end) fetch_from(keys, a.keys, begin);
    await_sheet();
    uint32_t queries[WIDTH / 16][4];
#pragma unroll
    for (uint32_t d = 0; d < WIDTH / 16; d++) {
        load_fragments(queries[d], &staged[warp_row + lane % 16][d * 16 + lane / 16 * 8]);
    }
    if constexpr (KEYS < SHEET) {
        __syncthreads();
        if (begin < end) fetch_from(keys, a.keys, begin);
    }

    const uint32_t own[2] = {task.start + warp_row + lane / 4, task.start + warp_row + lane / 4 + 8};
    const uint32_t limit[2] = {lesser(seen_by(own[0]), end), lesser(seen_by(own[1]), end)};
    // Finite, so that a row with no key yet subtracts to no NaN.
    float highest[2] = {-1e30f, -1e30f}, total[2] = {0.f, 0.f}, mixed[WIDTH / 8][4] = {};
    for (uint32_t first = begin; first < end; first += KEYS) {
        // Each sheet loads while the other is multiplied.
        await_sheet();
        fetch_from(values, a.values, first);
        float scores[KEYS / 8][4] = {};
        if (has_queries) {
#pragma unroll
            for (uint32_t d = 0; d < WIDTH / 16; d++) {
#pragma unroll
                for (uint32_t k = 0; k < KEYS / 16; k++) {
                    uint32_t right[4];
                    load_fragments(right, &keys[k * 16 + lane / 16 * 8 + lane % 8][d * 16 + lane / 8 % 2 * 8]);
                    T::multiply(scores[2 * k], queries[d], right[0], right[1]);
                    T::multiply(scores[2 * k + 1], queries[d], right[2], right[3]);
                }
            }
        }
        await_sheet();
        if (first + KEYS < end) fetch_from(keys, a.keys, first + KEYS);
        if (!has_queries) continue;

        uint32_t weights[KEYS / 16][4];
#pragma unroll
        for (uint32_t r = 0; r < 2; r++) {
            float peak = highest[r];
#pragma unroll
            for (uint32_t i = 0; i < KEYS / 4; i++) {
                float& score = scores[i / 2][2 * r + i % 2];
                score = first + i / 2 * 8 + lane % 4 * 2 + i % 2 < limit[r] ? score * a.scale : -INFINITY;
                peak = fmaxf(peak, score);
            }
            peak = over_lanes<Max, 4>(peak);
            const float decay = exp2f(highest[r] - peak);
            highest[r] = peak;
            total[r] *= decay;
#pragma unroll
            for (uint32_t i = 0; i < WIDTH / 4; i++) mixed[i / 2][2 * r + i % 2] *= decay;
#pragma unroll
            for (uint32_t k = 0; k < KEYS / 8; k++) {
                const float low = exp2f(scores[k][2 * r] - peak), high = exp2f(scores[k][2 * r + 1] - peak);
                total[r] += low + high;
                weights[k / 2][k % 2 * 2 + r] = T::narrow(low) | (uint32_t)T::narrow(high) << 16;
            }
        }
#pragma unroll
        for (uint32_t k = 0; k < KEYS / 16; k++) {
#pragma unroll
            for (uint32_t d = 0; d < WIDTH / 16; d++) {
                uint32_t right[4];
                load_fragments_transposed(right, &values[k * 16 + lane % 16][d * 16 + lane / 16 * 8]);
                T::multiply(mixed[2 * d], weights[k], right[0], right[1]);
                T::multiply(mixed[2 * d + 1], weights[k], right[2], right[3]);
            }
        }
    }

#pragma unroll
    for (uint32_t r = 0; r < 2; r++) {
        const float sum = over_lanes<Sum, 4>(total[r]), gain = sum == 0.f ? 0.f : 1.f / sum;
        if (own[r] >= task.end) continue;
        const size_t heads = gridDim.y * a.group;
        const size_t vector = ((size_t)blockIdx.z * a.rows + row_of(own[r])) * heads + head_of(own[r]);
        if (a.partial && lane % 4 == 0) a.partial[vector * (a.head_dim + 1) + a.head_dim] = highest[r] + log2f(sum);
#pragma unroll
        for (uint32_t i = 0; i < WIDTH / 4; i++) {
            const uint32_t column = i / 2 * 8 + lane % 4 * 2 + i % 2;
            const float y = mixed[i / 2][2 * r + i % 2] * gain;
            if (column >= a.head_dim) continue;
            if (a.partial) {
                a.partial[vector * (a.head_dim + 1) + column] = y;
            } else {
                a.out[vector * a.head_dim + column] = T::narrow(y);
            }
        }
    }
}

struct Merge {
    const float* partial;
    uint16_t* out;
    uint32_t splits;
    uint32_t head_dim;
};

// Joins the splits of one head of one row, each by the logarithm of its share of the softmax.
template <class T>
DEVICE void merge(const Merge& a) {
    if (threadIdx.x >= a.head_dim) return;
    const auto part = [&](uint32_t split) {
        return a.partial + ((size_t)split * gridDim.x + blockIdx.x) * (a.head_dim + 1);
    };
    float highest = -INFINITY, total = 0.f, mixed = 0.f;
    for (uint32_t split = 0; split < a.splits; split++) highest = fmaxf(highest, part(split)[a.head_dim]);
    for (uint32_t split = 0; split < a.splits; split++) {
        const float weight = exp2f(part(split)[a.head_dim] - highest);
        total += weight;
        mixed += weight * part(split)[threadIdx.x];
    }
    a.out[(size_t)blockIdx.x * a.head_dim + threadIdx.x] = T::narrow(mixed / total);
}
