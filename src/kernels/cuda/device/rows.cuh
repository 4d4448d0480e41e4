// What comes between the products: biases, activations, gates, residuals, lookups and norms.

enum Activation : uint32_t { IDENTITY, GELU, GELU_TANH, QUICK_GELU, GATED };

struct Finish {
    // With GATED, a row of each holds the gates and then their partners.
    const uint16_t* product;
    const uint16_t* bias;      // Optional.
    const uint16_t* residual;  // Optional.
    uint16_t* out;
    uint32_t width;
    Activation activation;
};

DEVICE float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }

// A block takes part of the row `blockIdx.x`.
template <class T>
DEVICE void finish(const Finish& a) {
    const uint32_t column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= a.width) return;
    const size_t first = (size_t)blockIdx.x * a.width;
    const uint16_t* row = a.product + (a.activation == GATED ? 2 * first : first);
    const auto affine = [&](uint32_t at) { return T::widen(row[at]) + (a.bias ? T::widen(a.bias[at]) : 0.f); };
    float y = affine(column);
    switch (a.activation) {
        case IDENTITY: break;
        case GELU: y *= 0.5f + 0.5f * erff(y * 0.70710678f); break;
        case GELU_TANH: y *= sigmoid(1.59576912f * (y + 0.044715f * y * y * y)); break;
        case QUICK_GELU: y *= sigmoid(1.702f * y); break;
        case GATED: y *= sigmoid(y) * affine(a.width + column); break;
    }
    a.out[first + column] = T::narrow(a.residual ? y + T::widen(a.residual[first + column]) : y);
}

struct Attenuate {
    uint16_t* x;
    const uint16_t* gates;
    uint32_t width;
};

// Multiplies by the sigmoid of the gates, in place. A block takes part of the row `blockIdx.x`.
template <class T>
DEVICE void attenuate(const Attenuate& a) {
    const uint32_t column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= a.width) return;
    const size_t at = (size_t)blockIdx.x * a.width + column;
    a.x[at] = T::narrow(T::widen(a.x[at]) * sigmoid(T::widen(a.gates[at])));
}

struct Gather {
    const uint16_t* table;
    const uint32_t* indices;
    uint16_t* out;
    uint32_t height;
    uint32_t width;
};

// A block takes part of the row `blockIdx.x`. An index outside the table gives zeros.
template <class T>
DEVICE void gather(const Gather& a) {
    const uint32_t column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= a.width) return;
    const uint32_t row = a.indices[blockIdx.x];
    a.out[(size_t)blockIdx.x * a.width + column] = row < a.height ? a.table[(size_t)row * a.width + column] : 0;
}

struct Normalize {
    uint16_t* x;
    const uint16_t* residual;  // Optional. It is added to `x`, in place, before the norm.
    const uint16_t* scale;
    const uint16_t* bias;  // With one it is LayerNorm, and with none RMSNorm.
    uint16_t* out;         // It may be `x`.
    uint32_t width;
    uint32_t row_stride;
    float eps;
};

// A block takes vector `blockIdx.y` of row `blockIdx.x`. A thread rereads only what it wrote itself.
template <class T>
DEVICE void normalize(const Normalize& a) {
    const size_t first = (size_t)blockIdx.x * a.row_stride + blockIdx.y * a.width;
    uint16_t* x = a.x + first;
    float total = 0.f;
    for (uint32_t at = threadIdx.x; at < a.width; at += blockDim.x) {
        if (a.residual) x[at] = T::narrow(T::widen(x[at]) + T::widen(a.residual[first + at]));
        total += T::widen(x[at]);
    }
    const float mean = a.bias ? over_block<Sum>(total) / a.width : 0.f;
    float squares = 0.f;
    for (uint32_t at = threadIdx.x; at < a.width; at += blockDim.x) {
        const float centred = T::widen(x[at]) - mean;
        squares += centred * centred;
    }
    const float gain = 1.f / sqrtf(over_block<Sum>(squares) / a.width + a.eps);
    for (uint32_t at = threadIdx.x; at < a.width; at += blockDim.x) {
        const float y = (T::widen(x[at]) - mean) * gain * T::widen(a.scale[at]);
        a.out[first + at] = T::narrow(a.bias ? y + T::widen(a.bias[at]) : y);
    }
}
