// Adding up a window: one term, long sums, and one whole output.
#pragma once
#include "stage.cuh"

// Each reduction is an identity and an operation. One that is not listed does not compile.
template <Reduction>
struct Reducer;

template <>
struct Reducer<Reduction::multiply> {
  __device__ static Sum identity() { return 0; }
  __device__ static Sum join(Sum sum, Sum cell, Sum weight) { return sum + cell * weight; }
};

template <>
struct Reducer<Reduction::average> {
  __device__ static Sum identity() { return 0; }
  __device__ static Sum join(Sum sum, Sum cell, Sum) { return sum + cell; }
};

template <>
struct Reducer<Reduction::maximum> {
  __device__ static Sum identity() { return is_whole<Sum> ? Sum(lowest<Sum>) : Sum(-__uint_as_float(0x7f800000)); }
  __device__ static Sum join(Sum sum, Sum cell, Sum) { return cell > sum || cell != cell ? cell : sum; }
};

template <>
struct Reducer<Reduction::minimum> {
  __device__ static Sum identity() { return is_whole<Sum> ? Sum(highest<Sum>) : Sum(__uint_as_float(0x7f800000)); }
  __device__ static Sum join(Sum sum, Sum cell, Sum) { return cell < sum || cell != cell ? cell : sum; }
};

__device__ inline Sum empty_sum() { return Reducer<REDUCTION>::identity(); }

// Whether a tap takes part.
__device__ inline bool counts(Sum weight) { return !SKIP_ZEROS || weight != 0; }

__device__ inline void add_term(Sum& sum, Sum cell, Sum weight) { sum = Reducer<REDUCTION>::join(sum, cell, weight); }

// Keeps the error of N long sums down, by moving them into totals after each block of terms. What that addition rounds
// off starts the next block, as in Kahan's summation.
template <int N>
struct LongSums {
  static constexpr int PACKED = N % 4 ? 1 : 4;
  Pack<Sum, PACKED> totals[N / PACKED];
  int terms = 0;

  // Many totals belong in local memory. An index that the compiler cannot know to be zero keeps them there.
  __device__ __forceinline__ Pack<Sum, PACKED>& total(int i) { return totals[i / PACKED + (N > 16 ? blockIdx.z : 0)]; }

  __device__ __forceinline__ LongSums() {
#pragma unroll
    for (int i = 0; LONG_SUM && i < N; i += PACKED) total(i) = {};
  }

  // Call it after adding `added` terms to each sum. It leaves room for as many again.
  __device__ __forceinline__ void carry(Sum* sums, int added) {
    if (!LONG_SUM || (terms += added) + added <= LONGEST_BLOCK) return;
    terms = 0;
#pragma unroll
    for (int first = 0; first < N; first += PACKED) {
      Pack<Sum, PACKED> running = total(first);
#pragma unroll
      for (int i = 0; i < PACKED; i++) {
        const Sum next = running[i] + sums[first + i], lost = running[i] - next + sums[first + i];
        running[i] = next, sums[first + i] = lost * 0 == 0 ? lost : 0;
      }
      total(first) = running;
    }
  }

  __device__ __forceinline__ void settle(Sum* sums) {
#pragma unroll
    for (int i = 0; LONG_SUM && i < N; i++) sums[i] += total(i)[i % PACKED];
  }
};

__device__ inline Sum weight_of(const Problem& p, Index d, Index h, Index w, Index group, Index input, Index output) {
  if constexpr (SEPARABLE) return factor(p, p.d, d) * factor(p, p.h, h) * factor(p, p.w, w);
  else if constexpr (WEIGHTED) return rounded(weight_at(p, d, h, w, group, input, output));
  else return 1;
}

// One output's sum, straight from global memory.
__device__ inline Sum window_sum(const Problem& p, const Pixel& at, Index group, Index output) {
  Sum sum = empty_sum();
  LongSums<1> long_sum;
#pragma unroll 1
  for (Index d = 0; d < p.d.kernel; d++) {
#pragma unroll 1
    for (Index h = 0; h < p.h.kernel; h++) {
      const Index depth = source(p, p.d, position(p.d, at.d, d)), row = source(p, p.h, position(p.h, at.h, h));
#pragma unroll 1
      for (Index w = 0; w < p.w.kernel; w++) {
        const Index cell = cell_at(p, {at.n, depth, row, source(p, p.w, position(p.w, at.w, w))});
        if (SKIP_PADDING && cell < FILLED) continue;
#pragma unroll(SKIP_PADDING ? 1 : 4)
        for (Index input = 0; input < p.inputs; input++) {
          const Sum weight = weight_of(p, d, h, w, group, input, output);
          const Sum value = convert<Sum>(read_channels<1>(p, cell, group * p.inputs + input, 1)[0]);
          if (counts(weight)) add_term(sum, value, weight);
          if (SKIP_PADDING && sum != sum) return sum;
          long_sum.carry(&sum, 1);
        }
      }
    }
  }
  long_sum.settle(&sum);
  return sum;
}
