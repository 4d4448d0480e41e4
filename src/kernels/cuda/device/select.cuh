// Finds the best of a row of scores with no sorting. A whole block calls each of these.

struct Scores {
    const float* of;
    uint32_t count;

    // Higher for a better token: by score, and among equals for the lower id.
    DEVICE uint64_t rank(uint32_t token) const {
        const uint32_t bits = __float_as_uint(of[token]);
        const uint32_t ordered = bits >> 31 ? ~bits : bits | 1u << 31;
        return (uint64_t)ordered << 32 | ~token;
    }
};

// Calls `visit` with each of this thread's tokens.
template <class Visit>
DEVICE void for_own_tokens(uint32_t count, Visit visit) {
#pragma unroll 4
    for (uint32_t token = threadIdx.x; token < count; token += blockDim.x) visit(token);
}

struct Scored {
    uint32_t token;
    float score;
};

// Of equal scores, the first. Token ids are exact in a float, so they go through the same reduction.
DEVICE Scored likeliest(Scores scores) {
    Scored own = {0, -INFINITY};
    for_own_tokens(scores.count, [&](uint32_t token) {
        if (scores.of[token] > own.score) own = {token, scores.of[token]};
    });
    const float peak = over_block<Max>(own.score);
    const float first = -over_block<Max>(own.score == peak ? -(float)own.token : -INFINITY);
    return {(uint32_t)first, peak};
}

// The highest rank from which the tokens measure `enough`, found a byte at a time. Measures are
// whole numbers, so that the order in which threads add them does not matter.
template <class Measure>
DEVICE uint64_t floor_for(Scores scores, uint32_t enough, Measure measure) {
    constexpr uint32_t DIGITS = 256;
    __shared__ uint32_t by_digit[DIGITS];
    uint64_t floor = 0;
    for (int32_t place = 56; place >= 0; place -= 8) {
        __syncthreads();
        for (uint32_t digit = threadIdx.x; digit < DIGITS; digit += blockDim.x) by_digit[digit] = 0;
        __syncthreads();
        for_own_tokens(scores.count, [&](uint32_t token) {
            // Below DIGITS only if its earlier digits are the floor's.
            const uint64_t digit = (scores.rank(token) ^ floor) >> place;
            const uint32_t amount = digit < DIGITS ? measure(token) : 0;
            if (amount > 0) atomicAdd(&by_digit[digit], amount);
        });
        __syncthreads();
        uint32_t digit = DIGITS - 1;
        for (; digit > 0 && by_digit[digit] < enough; digit--) enough -= by_digit[digit];
        floor |= (uint64_t)digit << place;
        if (by_digit[digit] == enough) break;
    }
    return floor;
}

DEVICE uint64_t floor_of_best(Scores scores, uint32_t count) {
    return floor_for(scores, count, [](uint32_t) { return 1u; });
}

// The token at which the weights, in order of id, pass `left`. With no weight at all, `otherwise`.
template <class Weight>
DEVICE uint32_t token_at(uint32_t count, float left, uint32_t otherwise, Weight weight) {
    __shared__ float runs[1024];
    uint32_t start = 0, end = count;
    // Each round narrows the range to one thread's run.
    while (end - start > 1) {
        const uint32_t length = (end - start + blockDim.x - 1) / blockDim.x, own = start + threadIdx.x * length;
        float total = 0.f;
        for (uint32_t token = own; token < lesser(own + length, end); token++) total += weight(token);
        __syncthreads();
        runs[threadIdx.x] = total;
        __syncthreads();
        // If rounding leaves a little over, the last run with any weight takes it.
        uint32_t chosen = blockDim.x;
        float before = 0.f, passed = 0.f;
        for (uint32_t run = 0; run * length < end - start && passed <= left; run++) {
            if (runs[run] > 0.f) {
                chosen = run;
                before = passed;
                passed += runs[run];
            }
        }
        if (chosen == blockDim.x) return otherwise;
        left -= before;
        start += chosen * length;
        end = lesser(start + length, end);
    }
    return start;
}
