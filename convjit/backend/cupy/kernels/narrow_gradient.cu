// The weight gradient for few channels to a group.
//
// A thread holds TAPS adjacent taps of a filter row, for one input and OUTPUTS outputs. It visits every `shares`-th run
// of RUN pixels, and writes partial sums for add_partials.cu.
#include "reduce.cuh"

constexpr int WINDOW = (RUN - 1) * COLUMN_STRIDE + (TAPS - 1) * COLUMN_DILATION + 1;

struct Arguments {
  Problem problem;
  Index items;
  Divisor near_shares, output_tiles, inputs, groups, segments, filter_rows, filter_depths;  // digits of an item
  Divisor runs, rows, depths;
  Index shares, all_runs, weights;
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS, BLOCKS_ASKED)
    narrow_gradient(const __grid_constant__ Arguments a) {
  const Problem& p = a.problem;
  Index rest = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (rest >= a.items) return;
  const Index near_share = take(rest, a.near_shares), first_output = take(rest, a.output_tiles) * OUTPUTS;
  const Index input = take(rest, a.inputs), group = take(rest, a.groups), first_tap = take(rest, a.segments) * TAPS;
  const Index tap_row = take(rest, a.filter_rows), tap_depth = take(rest, a.filter_depths), share = near_share + rest;
  const Index channel = group * p.inputs + input;
  const int outputs = at_most(OUTPUTS, p.outputs - first_output);

  Sum sums[TAPS * OUTPUTS] = {};
  LongSums<TAPS * OUTPUTS> long_sums;
#pragma unroll 1
  for (Index run = share; run < a.all_runs; run += a.shares) {
    Index n = run;
    const Index w = take(n, a.runs) * RUN, h = take(n, a.rows), d = take(n, a.depths);
    const Pixel row = {n, source(p, p.d, position(p.d, d, tap_depth)), source(p, p.h, position(p.h, h, tap_row)),
                       position(p.w, w, first_tap)};
    Pack<X, WINDOW> window;
    if (row.w >= 0 && row.w + WINDOW <= p.w.inside) {
      window = read_inside<WINDOW, 1>(p, row, channel, 1);
    } else {
#pragma unroll
      for (int i = 0; i < WINDOW; i++) window[i] = read_in_row<1>(p, {n, row.d, row.h, row.w + i}, channel, 1)[0];
    }
    const int pixels = at_most(RUN, p.w.outputs - w);
    const Y* dy = p.y + (offset(p.y_strides, {n, d, h, w}) + (group * p.outputs + first_output) * p.y_strides.channel);
    Pack<Y, OUTPUTS> gradients[RUN];
#pragma unroll
    for (int r = 0; r < RUN; r++)
      if (r < pixels) gradients[r] = line<OUTPUTS>(p.y_strides.channel, outputs).read(dy + r * p.y_strides.w);
#pragma unroll
    for (int r = 0; r < RUN; r++) {
      if (r >= pixels) continue;
#pragma unroll
      for (int i = 0; i < TAPS * OUTPUTS; i++)
        sums[i] += convert<Sum>(window[r * COLUMN_STRIDE + i / OUTPUTS * COLUMN_DILATION]) *
                   rounded(gradients[r][i % OUTPUTS]);
    }
    long_sums.carry(sums, RUN);
  }
  long_sums.settle(sums);

  Sum* partials = (Sum*)p.scratch + share * a.weights;
#pragma unroll
  for (int i = 0; i < TAPS * OUTPUTS; i++) {
    const Index column = first_tap + i / OUTPUTS, tap = (tap_depth * p.h.kernel + tap_row) * p.w.kernel + column;
    if (column < p.w.kernel && i % OUTPUTS < outputs)
      partials[(tap * p.groups * p.inputs + channel) * p.outputs + first_output + i % OUTPUTS] = sums[i];
  }
}
