// Picks a token from a row of logits, as `Draw::pick` does.

struct Filters {
    uint32_t top_k;  // Zero means off.
    float temperature;
    float top_p;
    float min_p;
    float uniform;
};

struct Bias {
    uint32_t token;
    float added;
};

struct Penalty {
    uint32_t token;
    float factor;
    float subtracted;
};

// Items that start at a word of a buffer.
struct List {
    uint32_t start;
    uint32_t count;
};

// One draw. Its lists are in the orders' buffer, but for the last.
struct Order {
    uint32_t row;
    Filters filters;
    List biases;
    List penalties;
    List banned;
    List allowed;  // Words, with a bit for each token. With none, every token is allowed.
    List report;   // In the results: the chosen token with its log-probability, then the best ones.
};

struct Sample {
    const uint16_t* logits;
    const Order* orders;
    float* scores;      // A row for each order to work in.
    uint32_t* results;  // Each order's token, then the reports.
    uint32_t vocabulary;
};

// Calls `visit` with each item, from any thread, and then waits for the block.
template <class Item, class Visit>
DEVICE void for_items(const Sample& a, List list, Visit visit) {
    const Item* items = (const Item*)((const uint32_t*)a.orders + list.start);
    for (uint32_t at = threadIdx.x; at < list.count; at += blockDim.x) visit(items[at]);
    __syncthreads();
}

// Returns whether there was anything to do.
DEVICE bool adjust(const Sample& a, const Order& order, float* scores) {
    if (order.biases.count + order.penalties.count + order.banned.count + order.allowed.count == 0) return false;
    // Other threads may still be reading the scores.
    __syncthreads();
    for_items<Bias>(a, order.biases, [&](Bias bias) { scores[bias.token] += bias.added; });
    for_items<Penalty>(a, order.penalties, [&](Penalty penalty) {
        const float score = scores[penalty.token];
        scores[penalty.token] = (score > 0.f ? score / penalty.factor : score * penalty.factor) - penalty.subtracted;
    });
    for_items<uint32_t>(a, order.banned, [&](uint32_t token) { scores[token] = -INFINITY; });
    if (order.allowed.count == 0) return true;
    const uint32_t* allowed = (const uint32_t*)a.orders + order.allowed.start;
    for_own_tokens(a.vocabulary, [&](uint32_t token) {
        const uint32_t bits = token / 32 < order.allowed.count ? allowed[token / 32] : 0;
        if (!(bits >> token % 32 & 1)) scores[token] = -INFINITY;
    });
    return true;
}

// The logarithm of the softmax's sum, where the highest score counts as zero.
DEVICE float log_total(Scores scores, float peak) {
    float total = 0.f;
    for_own_tokens(scores.count, [&](uint32_t token) { total += expf(scores.of[token] - peak); });
    return logf(over_block<Sum>(total));
}

// Writes the `count` best tokens to `top`, in any order.
template <class Logprob>
DEVICE void report_best(Scores scores, uint32_t count, Scored* top, Logprob logprob) {
    __shared__ uint32_t written;
    if (threadIdx.x == 0) written = 0;
    const uint64_t floor = floor_of_best(scores, count);
    for_own_tokens(scores.count, [&](uint32_t token) {
        if (scores.rank(token) >= floor) top[atomicAdd(&written, 1u)] = {token, logprob(token)};
    });
}

// As `Filters::pick`, for a temperature above zero.
DEVICE uint32_t draw(Scores scores, Scored best, Filters filters) {
    uint64_t floor = filters.top_k ? floor_of_best(scores, filters.top_k) : 0;
    const auto weight = [&](uint32_t token) {
        const float relative = expf((scores.of[token] - best.score) / filters.temperature);
        return relative >= filters.min_p && scores.rank(token) >= floor ? relative : 0.f;
    };
    const auto total_weight = [&] {
        float total = 0.f;
        for_own_tokens(scores.count, [&](uint32_t token) { total += weight(token); });
        return over_block<Sum>(total);
    };
    if (filters.top_p < 1.f) {
        // All the weight is this many units, which leaves a word room for their rounding.
        constexpr float WHOLE = 1u << 31;
        const float unit = total_weight() / WHOLE;
        const auto units = [&](uint32_t token) { return (uint32_t)fmaxf(weight(token) / unit + 0.5f, 0.f); };
        const uint64_t nucleus = floor_for(scores, (uint32_t)fmaxf(filters.top_p * WHOLE, 1.f), units);
        floor = nucleus > floor ? nucleus : floor;
    }
    return token_at(scores.count, filters.uniform * total_weight(), best.token, weight);
}

// A block takes one order.
template <class T>
DEVICE void sample(const Sample& a) {
    const Order order = a.orders[blockIdx.x];
    const uint16_t* logits = a.logits + (size_t)order.row * a.vocabulary;
    float* row = a.scores + (size_t)blockIdx.x * a.vocabulary;
    const Scores scores = {row, a.vocabulary};
    for_own_tokens(a.vocabulary, [&](uint32_t token) { row[token] = T::widen(logits[token]); });
    Scored best = likeliest(scores);

    Scored* report = (Scored*)(a.results + order.report.start);
    const float peak = best.score, log_sum = order.report.count > 0 ? log_total(scores, peak) : 0.f;
    const auto logprob = [&](uint32_t token) { return T::widen(logits[token]) - peak - log_sum; };
    if (order.report.count > 1) report_best(scores, order.report.count - 1, report + 1, logprob);

    if (adjust(a, order, row)) best = likeliest(scores);
    const uint32_t token = order.filters.temperature == 0.f ? best.token : draw(scores, best, order.filters);
    if (threadIdx.x > 0) return;
    a.results[blockIdx.x] = token;
    if (order.report.count > 0) report[0] = {token, logprob(token)};
}
