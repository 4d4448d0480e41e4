// What writes to the KV cache. It is `[planes, slots, kv_heads, head_dim]`, where a layer has a
// plane of keys and then one of values.

// The slot of a row that only pads a graph's batch.
constexpr uint32_t NO_SLOT = 0xffffffff;

struct Rotate {
    const uint16_t* qkv;
    const float* cos;
    const float* sin;
    const uint32_t* slots;  // With none, a row is its own slot.
    uint16_t* queries;
    uint16_t* keys;
    uint16_t* values;
    uint32_t heads;
    uint32_t kv_heads;
    uint32_t head_dim;
    uint32_t pairs;  // The angles in a row. Values after the first `2 * pairs` of a head are copied.
};

// RoPE with the cache write. A thread takes one pair of values in the row `blockIdx.x`.
template <class T>
DEVICE void rotate(const Rotate& a) {
    const uint32_t half = a.head_dim / 2, all_heads = a.heads + 2 * a.kv_heads;
    const uint32_t pair = blockIdx.y * blockDim.x + threadIdx.x, head = pair / half, at = pair % half;
    const size_t row = blockIdx.x, slot = a.slots ? a.slots[row] : row;
    if (head >= all_heads || slot == NO_SLOT) return;

    const uint16_t* from = a.qkv + (row * all_heads + head) * a.head_dim;
    const bool is_value = head >= a.heads + a.kv_heads;
    uint16_t* to = head < a.heads ? a.queries + (row * a.heads + head) * a.head_dim
                                  : (is_value ? a.values : a.keys) +
                                        (slot * a.kv_heads + (head - a.heads) % a.kv_heads) * a.head_dim;
    if (is_value || at >= a.pairs) {
        to[2 * at] = from[2 * at];
        to[2 * at + 1] = from[2 * at + 1];
        return;
    }
    const float x = T::widen(from[at]), y = T::widen(from[at + a.pairs]);
    const float cos = a.cos[row * a.pairs + at], sin = a.sin[row * a.pairs + at];
    to[at] = T::narrow(x * cos - y * sin);
    to[at + a.pairs] = T::narrow(y * cos + x * sin);
}

struct CopyBlocks {
    uint4* cache;
    const uint32_t* pairs;  // From, then to.
    uint64_t plane_vectors;
    uint32_t block_vectors;
    uint32_t count;
};

// A thread makes every copy, one after another, for its own 16 bytes of a block, which keeps their order.
template <class>
DEVICE void copy_blocks(const CopyBlocks& a) {
    const uint32_t at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= a.block_vectors) return;
    uint4* own = a.cache + blockIdx.y * a.plane_vectors + at;
    for (uint32_t copy = 0; copy < a.count; copy++) {
        own[(size_t)a.pairs[2 * copy + 1] * a.block_vectors] = own[(size_t)a.pairs[2 * copy] * a.block_vectors];
    }
}

constexpr uint32_t MOST_NUDGES = 4;
constexpr uint32_t MOST_HEAD_DIM = 256;

struct Place {
    uint32_t slot;
    uint32_t part;
    uint32_t nudges;  // A bit for each nudge that applies.
};

struct Shift {
    uint16_t* cache;
    const Place* places;
    const float* directions[MOST_NUDGES];  // Each `[layers, kv_heads, head_dim]`, as long as each head's weight.
    float strengths[MOST_NUDGES];
    uint64_t plane_slots;
    uint32_t layers;
    uint32_t kv_heads;
    uint32_t head_dim;
};

// The whole PTI shift. A warp takes one head of one layer, at the place `blockIdx.x`.
template <class T>
DEVICE void shift(const Shift& a) {
    constexpr uint32_t EACH = MOST_HEAD_DIM / WARP;
    const uint32_t index = (blockIdx.y * blockDim.x + threadIdx.x) / WARP, lane = threadIdx.x % WARP;
    if (index >= a.layers * a.kv_heads) return;
    const Place place = a.places[blockIdx.x];
    const size_t slot = (2 * (index / a.kv_heads) + place.part) * a.plane_slots + place.slot;
    uint16_t* stored = a.cache + (slot * a.kv_heads + index % a.kv_heads) * a.head_dim;

    float x[EACH], toward[EACH];
    const auto dot = [](const float(&left)[EACH], const float(&right)[EACH]) {
        float total = 0.f;
        for (uint32_t i = 0; i < EACH; i++) total += left[i] * right[i];
        return over_lanes<Sum>(total);
    };
    const auto inverse = [](float length) { return 1.f / fmaxf(length, 1e-12f); };
    const auto has = [&](uint32_t i) { return i * WARP + lane < a.head_dim; };
    for (uint32_t i = 0; i < EACH; i++) x[i] = has(i) ? T::widen(stored[i * WARP + lane]) : 0.f;
    const float length = sqrtf(dot(x, x));
    for (uint32_t i = 0; i < EACH; i++) x[i] *= inverse(length);

    for (uint32_t nudge = 0; nudge < MOST_NUDGES; nudge++) {
        if (!(place.nudges >> nudge & 1)) continue;
        const float* direction = a.directions[nudge] + index * a.head_dim;
        for (uint32_t i = 0; i < EACH; i++) toward[i] = has(i) ? direction[i * WARP + lane] : 0.f;
        const float cosine = dot(x, toward) * inverse(sqrtf(dot(toward, toward)));
        const float push = a.strengths[nudge] * (1.f + fmaxf(0.f, -cosine));
        for (uint32_t i = 0; i < EACH; i++) x[i] += push * toward[i];
        const float gain = inverse(sqrtf(dot(x, x)));
        for (uint32_t i = 0; i < EACH; i++) x[i] *= gain;
    }
    for (uint32_t i = 0; i < EACH; i++) {
        if (has(i)) stored[i * WARP + lane] = T::narrow(x[i] * length);
    }
}
