// One output of a filter or pool that leaves out missing cells. The mask comes in the residual's place.
#pragma once
#include "reduce.cuh"

constexpr Index IGNORED = -3;

__device__ inline Y without_missing(const Problem& p, const Pixel& at, Index channel) {
  Sum selected = empty_sum();
  double sum = 0, counted = 0, whole = 0;
#pragma unroll 1
  for (Index d = 0; d < p.d.kernel; d++) {
#pragma unroll 1
    for (Index h = 0; h < p.h.kernel; h++) {
      const Index depth = source(p, p.d, position(p.d, at.d, d)), row = source(p, p.h, position(p.h, at.h, h));
#pragma unroll 1
      for (Index w = 0; w < p.w.kernel; w++) {
        const Pixel sources = {at.n, depth, row, source(p, p.w, position(p.w, at.w, w))};
        const Index cell = cell_at(p, sources);
        const Sum weight = weight_of(p, d, h, w, channel, 0, 0);
        const Sum value = convert<Sum>(read_channels<1>(p, cell, channel, 1)[0]);
        whole += weight;
        if (!counts(weight) || cell == FILLED + IGNORED || (OMITS_NAN && value != value)) continue;
        const Index under = offset(p.residual_strides, sources) + channel * p.residual_strides.channel;
        if (HAS_MASK && cell >= FILLED && convert<float>(p.residual[under]) != 0) continue;
        counted += weight;
        if constexpr (SELECTS) add_term(selected, value, weight);
        else sum += double(value) * weight;
      }
    }
  }
  if constexpr (MARKS_EMPTY) return convert<Y>(float(counted == 0));
  else if (counted == 0) return convert<Y>(__uint_as_float(0x7fc00000));
  else if constexpr (SELECTS) return convert<Y>(selected);
  else return convert<Y>(sum / counted * (WEIGHTED ? whole : 1));
}
