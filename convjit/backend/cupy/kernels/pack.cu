// Writes the packed weights that packed.cuh describes, one piece a thread.
#include "packed.cuh"

struct Arguments {
  Problem problem;
  Index items;
  Divisor slices, chunks, output_tiles, filter_columns, filter_rows;
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS, BLOCKS_ASKED) pack(const __grid_constant__ Arguments a) {
  const Problem& p = a.problem;
  const Index item = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (item >= a.items) return;
  const int column = item % TILE_OUTPUTS;
  Index rest = item / TILE_OUTPUTS;
  Piece* place = (Piece*)p.scratch + (rest * SLICE_PIECES + HIGH + column);
  const Index slice = take(rest, a.slices);
  const Index first_input = (take(rest, a.chunks) * PIECES + slice % PIECES) * PIECE;
  const Index output = take(rest, a.output_tiles) * TILE_OUTPUTS + output_of(column), group = rest;
  Index d = slice / PIECES;
  const Index w = take(d, a.filter_columns), h = take(d, a.filter_rows);

  Pack<W, PIECE> raw = {};
  if (d < p.d.kernel && output < p.outputs && first_input < p.inputs)
    raw = line<PIECE>(p.weight_strides.input, at_most(PIECE, p.inputs - first_input))
              .read(&weight_at(p, d, h, w, group, first_input, output));
  put_piece<4>(place, -HIGH * 16, convert_each<Stored>(convert_each<Operand>(raw)));
}
