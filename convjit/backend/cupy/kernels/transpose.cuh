// One cell of a transpose, from the pixels that reach it. Here x is dy, and the axes are the forward convolution's.
#pragma once
#include "reduce.cuh"

// Calls `visit(pixel, tap)` for each pixel of an axis that has a tap on `cell`.
template <class Visit>
__device__ __forceinline__ void for_reaching(const Axis& axis, Index cell, Visit visit) {
  const Index reach = cell + axis.before, beyond = reach - (axis.kernel - 1) * axis.dilation;
#pragma unroll 1
  for (Index pixel = max(beyond + axis.stride - 1, Index(0)) / axis.stride; pixel < axis.outputs; pixel++) {
    const Index distance = reach - pixel * axis.stride;
    if (distance < 0) break;
    if (distance % axis.dilation == 0) visit(pixel, distance / axis.dilation);
  }
}

__device__ inline Sum transposed_sum(const Problem& p, const Pixel& at, Index group, Index output) {
  Sum sum = 0;
  LongSums<1> long_sum;
  for_reaching(p.d, at.d, [&](Index depth, Index d) {
    for_reaching(p.h, at.h, [&](Index row, Index h) {
      for_reaching(p.w, at.w, [&](Index column, Index w) {
        const X* cells =
            p.x + (offset(p.x_strides, {at.n, depth, row, column}) + group * p.inputs * p.x_strides.channel);
#pragma unroll 4
        for (Index input = 0; input < p.inputs; input++) {
          const Sum weight = rounded(weight_at(p, d, h, w, group, input, output));
          sum += convert<Sum>(cells[input * p.x_strides.channel]) * weight;
          long_sum.carry(&sum, 1);
        }
      });
    });
  });
  long_sum.settle(&sum);
  return sum;
}
