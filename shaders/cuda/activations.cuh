// The activations that several ops share.
#pragma once
#include "instructions.cuh"

INLINE float sigmoid(float x) { return rcp_approx(1 + exp2_approx(-LOG2_E * x)); }

INLINE float silu(float x) { return x * sigmoid(x); }

// A gated linear unit whose activation is x × sigmoid(x × (linear + cubic × x²)): SiLU, or GELU in its tanh form.
struct Glu {
    float linear;
    float cubic;

    __device__ float operator()(float gate, float up) const {
        return gate * rcp_approx(1 + exp2_approx(gate * fmaf(-LOG2_E * cubic * gate, gate, -LOG2_E * linear))) * up;
    }
};
