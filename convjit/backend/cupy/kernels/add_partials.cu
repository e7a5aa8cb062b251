// Adds a weight gradient's partial sums, which lie as [share][tap][group][input][output], in a fixed order.
// A block takes `lanes` weights, each with a team of threads that then adds up as a tree.
#include "problem.cuh"

struct Arguments {
  Problem problem;
  Divisor lanes, outputs, inputs, groups, filter_columns, filter_rows;
  Index team, shares, weights;
};

extern "C" __global__ void __launch_bounds__(MOST_THREADS, BLOCKS_ASKED)
    add_partials(const __grid_constant__ Arguments a) {
  const Problem& p = a.problem;
  Total* totals = (Total*)shared_memory() + threadIdx.x;
  int member = threadIdx.x;
  Index weight = blockIdx.x * a.lanes.value + take(member, a.lanes);
  Total total = 0;
  if (weight < a.weights) {
#pragma unroll 4
    for (Index share = member; share < a.shares; share += a.team)
      total += ((const Sum*)p.scratch)[share * a.weights + weight];
  }
  *totals = total;
  for (int half = a.team / 2; half > 0; half /= 2) {
    __syncthreads();
    if (member < half) *totals += totals[half * a.lanes.value];
  }
  if (member > 0 || weight >= a.weights) return;
  const Index output = take(weight, a.outputs), input = take(weight, a.inputs), group = take(weight, a.groups);
  const Index w = take(weight, a.filter_columns), h = take(weight, a.filter_rows);
  weight_at(p, weight, h, w, group, input, output) = convert<W>(*totals);
}
