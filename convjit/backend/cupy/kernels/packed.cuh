// The operands of the dense and wgmma kernels in shared memory, and their packed weights.
//
// A *piece* is 16 bytes of adjacent input channels, and a *chunk* is PIECES of them. A *slice* is one piece under one
// tap. A chunk's slices, tap by tap, are multiplied in *k-tiles* of SLICES. Packed weights lie as
// [group][tile of TILE_OUTPUTS outputs][chunk][k-tile][slice][part][column], each entry a piece; whatever is past the
// end of the taps, the inputs or the outputs is zero. Split products have a low and a high part, and others one part.
#pragma once
#include "problem.cuh"

constexpr int PIECE = 16 / sizeof(Stored), PARTS = SPLIT ? 2 : 1;
constexpr int SLICE_PIECES = PARTS * TILE_OUTPUTS, K_TILE_PIECES = SLICES * SLICE_PIECES;
constexpr int HIGH = SLICE_PIECES - TILE_OUTPUTS;  // a slice's first column of high parts
constexpr bool TF32 = TENSOR_CORES && same<Stored, float>;
using Piece = Pack<Stored, PIECE>;

// Tensor cores leave a thread two columns of every eight. Outputs are assigned to columns so that each thread gets
// runs of RUN adjacent ones, which it can store at once.
constexpr int RUN = 4 * PIECE <= TILE_OUTPUTS ? PIECE : 4;

__device__ constexpr int output_of(int column) {
  const int within = column % (4 * RUN);
  return TENSOR_CORES ? column - within + within % 8 / 2 * RUN + within / 8 * 2 + within % 2 : column;
}

// A split product has float32's accuracy: x_high * w_high, plus the correction x_high * w_low + x_low * w_high, all in
// TF32. Low parts are scaled up, so that those of tiny numbers keep their bits, and the correction is summed apart.
constexpr float LOW_SCALE = 2048, CORRECTION_SCALE = 2 * LOW_SCALE;

// Halving first gives every finite number finite parts, so that a zero weight hides it. Any other has NaN as its low.
struct Split {
  float half_high, scaled_low;

  __device__ explicit Split(float value) {
    half_high = __uint_as_float((__float_as_uint(value / 2) + 0x1000) & 0xffffe000);
    scaled_low = fmaf(half_high, -2, value) * LOW_SCALE;
  }
};

// Writes a piece as the products take it, with its low part `low` bytes further on. Weights make up for the halving.
template <int SPLIT_GAIN>
__device__ inline void put_piece(Piece* place, int low, const Piece& piece) {
  Piece parts[PARTS] = {piece};
  if constexpr (TF32) {
#pragma unroll
    for (int i = 0; i < PIECE; i++) {
      const float value = convert<float>(piece[i]);
      const Split split(value);
      parts[0][i] = convert<Stored>(SPLIT ? split.half_high * SPLIT_GAIN : to_tf32(value));
      if constexpr (SPLIT) parts[PARTS - 1][i] = convert<Stored>(split.scaled_low * SPLIT_GAIN);
    }
  }
#pragma unroll
  for (int part = 0; part < PARTS; part++) *(Piece*)((char*)place + part * low) = parts[part];
}
