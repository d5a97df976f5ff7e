// What can be done to one value, or to two. Mirrors `backends/activations.py`; `ops/rows.py` reads this list.
#include "values.cuh"

enum Function {
    COPY,
    ADD,
    MULTIPLY,
    ACTIVATE_SILU,
    ACTIVATE_GELU,
    ACTIVATE_GELU_ERF,
    ACTIVATE_RELU2,
    ACTIVATE_TANH,
    ACTIVATE_SIGMOID,
    GATE_SILU,
    GATE_GELU,
    GATE_SIGMOID,
    GATE_CLAMPED,
};

INLINE float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

INLINE float gelu(float x) { return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); }

INLINE float apply(int function, float x, float y) {
    switch (function) {
        case ADD: return x + y;
        case MULTIPLY: return x * y;
        case ACTIVATE_SILU: return x * sigmoid(x);
        case ACTIVATE_GELU: return gelu(x);
        case ACTIVATE_GELU_ERF: return x * (1 + erff(x * 0.7071067812f)) / 2;
        case ACTIVATE_RELU2: return x < 0 ? 0 : x * x;
        case ACTIVATE_TANH: return tanhf(x);
        case ACTIVATE_SIGMOID: return sigmoid(x);
        case GATE_SILU: return x * sigmoid(x) * y;
        case GATE_GELU: return gelu(x) * y;
        case GATE_SIGMOID: return sigmoid(x) * y;
        case GATE_CLAMPED: x = x > 7 ? 7 : x; return x * sigmoid(1.702f * x) * (clip(y, -7, 7) + 1);
        default: return x;
    }
}

INLINE Floats apply(int function, Floats x, const Floats& y) {
#pragma unroll
    for (int i = 0; i < 8; i++) x.at[i] = apply(function, x.at[i], y.at[i]);
    return x;
}
