// Writes the packed weights that packed.cuh describes, one piece a thread.
#include "packed.cuh"

struct Arguments {
  Problem problem;
  Index items;
  Divisor steps, chunks, output_tiles, filter_columns, filter_rows;
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS, BLOCKS_ASKED) pack(const __grid_constant__ Arguments a) {
  const Problem& p = a.problem;
  const Index item = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (item >= a.items) return;
  const int place = item % (SLICES * TILE_OUTPUTS);
  Index rest = item / (SLICES * TILE_OUTPUTS);
  Piece* piece = (Piece*)p.scratch + (rest * STEP_PIECES + place);
  const Index slice = take(rest, a.steps) * SLICES + place / TILE_OUTPUTS;
  const Index first_input = (take(rest, a.chunks) * PIECES + slice % PIECES) * PIECE;
  const Index output = take(rest, a.output_tiles) * TILE_OUTPUTS + place % TILE_OUTPUTS, group = rest;
  Index d = slice / PIECES;
  const Index w = take(d, a.filter_columns), h = take(d, a.filter_rows);

  Pack<W, PIECE> raw = {};
  if (d < p.d.kernel && output < p.outputs && first_input < p.inputs)
    raw = line<PIECE>(p.weight_steps.input, at_most(PIECE, p.inputs - first_input))
              .read(&weight_at(p, d, h, w, group, first_input, output));
  Piece weights = convert_each<Stored>(convert_each<Operand>(raw));
  if constexpr (TENSOR_CORES && same<Stored, float>) {
    Pack<Word, PIECE> high, corrections;
#pragma unroll
    for (int i = 0; i < PIECE; i++) {
      const float weight = convert<float>(weights[i]);
      const Split parts(weight);
      high[i] = SPLIT ? __float_as_uint(parts.half_high * (4 * SPLIT_SCALE)) : to_tf32(weight);
      corrections[i] = to_bfloat_pair(weight, 2 * parts.scaled_low);
    }
    pack_at<PIECE>((Word*)piece) = high;
    if constexpr (SPLIT) pack_at<PIECE>((Word*)(piece + SLICES * TILE_OUTPUTS)) = corrections;
  } else {
    *piece = weights;
  }
}
