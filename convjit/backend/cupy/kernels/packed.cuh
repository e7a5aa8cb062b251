// The dense kernel's operands in shared memory, and its packed weights.
//
// A *piece* is 16 bytes of adjacent input channels, and a *chunk* is PIECES of them. A *slice* is one piece under one
// tap. A chunk's slices, tap by tap, are multiplied in *steps* of SLICES. Packed weights lie as
// [group][tile of TILE_OUTPUTS outputs][chunk][step][part][slice][output], each entry a piece; whatever is past the end
// of the taps, the inputs or the outputs is zero. Split products have two parts, and all others one.
#pragma once
#include "problem.cuh"

constexpr int PIECE = 16 / sizeof(Stored), PARTS = SPLIT ? 2 : 1, STEP_PIECES = PARTS * SLICES * TILE_OUTPUTS;
using Piece = Pack<Stored, PIECE>;

// A split product has float32's accuracy: x_high * w_high in TF32, plus (x_low, x) . (w, w_low) in bfloat16. All three
// terms are scaled up, so that the low part of a tiny number keeps its bits. What overflows is summed again, directly.
constexpr float SPLIT_SCALE = 2048;

// Halving first gives every finite number finite parts, so that a zero weight hides it. Any other has NaN as `low`.
struct Split {
  float half, half_high, scaled_low;

  __device__ explicit Split(float value) {
    half = value / 2;
    half_high = __uint_as_float((__float_as_uint(half) + 0x1000) & 0xffffe000);
    scaled_low = fmaf(half_high, -2, value) * SPLIT_SCALE;
  }
};
