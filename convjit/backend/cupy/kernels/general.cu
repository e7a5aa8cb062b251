// One thread an output, with no tile: for tiny calls, windows that fit no tile, and transposes of many phases.
#include "finish.cuh"
#include "omit.cuh"
#include "selection.cuh"

struct Arguments {
  Problem problem;
  Index items;
  Divisor inner_channels, columns, rows, depths, outer_channels, outputs;  // one of the channel counts is 1
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS, BLOCKS_ASKED) general(const __grid_constant__ Arguments a) {
  const Problem& p = a.problem;
  for (Index item = Index(blockIdx.x) * blockDim.x + threadIdx.x; item < a.items;
       item += Index(gridDim.x) * blockDim.x) {
    Index rest = item, channel = take(rest, a.inner_channels);
    const Index w = take(rest, a.columns), h = take(rest, a.rows), d = take(rest, a.depths);
    channel += take(rest, a.outer_channels);
    const Target target = {{rest, d, h, w}, channel, 1, 1};
    const Index output = take(channel, a.outputs);
    if constexpr (OMITS_NAN || HAS_MASK) p.y[target.offset_in(p.y_strides)] = without_missing(p, target.at, channel);
    else if constexpr (HAS_KEYS) p.y[target.offset_in(p.y_strides)] = selected(p, target.at, channel);
    else if constexpr (TRANSPOSED) finish<1, 1>(p, target, {transposed_sum(p, target.at, channel, output)}, {});
    else finish<1, 1>(p, target, {window_sum(p, target.at, channel, output)}, read_residual<1, 1>(p, target));
  }
}
