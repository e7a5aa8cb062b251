// One cell of a `Selection`, whose keys are in the place of the residual.
#pragma once
#include "transpose.cuh"

// Calls `visit(cell)` for each cell that counts in a window along an axis.
template <class Visit>
__device__ __forceinline__ void for_counted(const Axis& axis, Index output, Visit visit) {
#pragma unroll 1
  for (Index tap = 0; tap < axis.kernel; tap++)
    if (const Index cell = position(axis, output, tap); cell >= 0 && cell < axis.counted_to) visit(cell);
}

// Where a window has its first extreme key, or its last NaN. `w` is negative if it has no cell.
__device__ inline Pixel extreme_of(const Problem& p, const Pixel& window, Index channel) {
  Pixel chosen = {window.n, 0, 0, -1};
  const Residual* keys = p.residual + channel * p.residual_strides.channel;
  Sum best = 0;
  for_counted(p.d, window.d, [&](Index d) {
    for_counted(p.h, window.h, [&](Index h) {
      for_counted(p.w, window.w, [&](Index w) {
        const Pixel cell = {window.n, d, h, w};
        const Sum key = convert<Sum>(keys[offset(p.residual_strides, cell)]);
        if (chosen.w < 0 || key != key || (REDUCTION == Reduction::maximum ? key > best : key < best))
          best = key, chosen = cell;
      });
    });
  });
  return chosen;
}

__device__ inline Y selected(const Problem& p, const Pixel& at, Index channel) {
  const auto read = [&](const Pixel& from) { return p.x[offset(p.x_strides, from) + channel * p.x_strides.channel]; };
  if constexpr (!TRANSPOSED) {
    const Pixel chosen = extreme_of(p, at, channel);
    return chosen.w < 0 ? convert<Y>(Sum(0)) : convert<Y>(read(chosen));
  }
  Sum sum = 0;
  for_reaching(p.d, at.d, [&](Index d, Index) {
    for_reaching(p.h, at.h, [&](Index h, Index) {
      for_reaching(p.w, at.w, [&](Index w, Index) {
        const Pixel window = {at.n, d, h, w}, chosen = extreme_of(p, window, channel);
        if (chosen.d == at.d && chosen.h == at.h && chosen.w == at.w) sum += convert<Sum>(read(window));
      });
    });
  });
  return convert<Y>(sum);
}
