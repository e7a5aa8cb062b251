// From sums to results. Only this file knows the bias, the residual, the activation and y's type.
#pragma once
#include "reduce.cuh"

// A fragment of outputs from this one on. With no channels, there is none.
struct Target {
  Pixel at;
  Index channel;
  int columns, channels;

  __device__ Index offset_in(const Strides& strides) const { return offset(strides, at) + channel * strides.channel; }

  template <int COLUMNS, int CHANNELS>
  __device__ Fragment<COLUMNS, CHANNELS> fragment(const Strides& strides) const {
    return {strides.w, strides.channel, columns, channels};
  }
};

template <class T>
__device__ inline T activate(T v, T slope) {
  if constexpr (ACTIVATION == Activation::relu) return v < 0 ? 0 : v;
  if constexpr (ACTIVATION == Activation::relu6) return v < 0 ? 0 : v > 6 ? 6 : v;
  if constexpr (!is_whole<T>) {
    if constexpr (ACTIVATION == Activation::leaky_relu) return v < 0 ? slope * v : v;
    if constexpr (ACTIVATION == Activation::elu) return v < 0 ? expm1(v) : v;
    if constexpr (ACTIVATION == Activation::gelu) return v / 2 * erfc(v * T(-0.70710678118654752));
    if constexpr (ACTIVATION == Activation::silu) return v / (1 + exp(-v));
    if constexpr (ACTIVATION == Activation::sigmoid) return 1 / (1 + exp(-v));
    if constexpr (ACTIVATION == Activation::tanh) return tanh(v);
    if constexpr (ACTIVATION == Activation::hardswish) return v * (v < -3 ? 0 : v > 3 ? 1 : (v + 3) / 6);
    if constexpr (ACTIVATION == Activation::hardsigmoid) return v < -3 ? 0 : v > 3 ? 1 : (v + 3) / 6;
    if constexpr (ACTIVATION == Activation::negative) return -v;
    if constexpr (ACTIVATION == Activation::square) return v * v;
    if constexpr (ACTIVATION == Activation::sqrt) return sqrt(v);
  }
  return v;
}

// The taps of one output that an average counts.
__device__ inline Sum counted(const Axis& axis, Index output) {
  const Index first = position(axis, output, 0);
  if (first >= axis.counted_from && position(axis, output, axis.kernel - 1) < axis.counted_to) return axis.kernel;
  Index count = 0;
#pragma unroll 1
  for (Index tap = 0, at = first; tap < axis.kernel; tap++, at += axis.dilation)
    count += at >= axis.counted_from && at < axis.counted_to;
  return count;
}

template <int COLUMNS, int CHANNELS>
__device__ inline Pack<Residual, COLUMNS * CHANNELS> read_residual(const Problem& p, const Target& target) {
  if (!HAS_RESIDUAL || target.channels <= 0) return {};
  return target.fragment<COLUMNS, CHANNELS>(p.residual_strides).read(p.residual + target.offset_in(p.residual_strides));
}

// Replaces each of V sums that is not finite by `direct(i)`. That is rare, so the loop is not unrolled.
template <int V, class Direct>
__device__ __forceinline__ void retake(Sum* sums, Direct direct) {
  static_assert(V <= 32);
  Word spoiled = 0;
#pragma unroll
  for (int i = 0; i < V; i++) spoiled |= Word(sums[i] * 0 != 0) << i;
#pragma unroll 1
  for (int i = 0; spoiled; i++, spoiled >>= 1) {
    if (!(spoiled & 1)) continue;
    const Sum sum = direct(i);
#pragma unroll
    for (int j = 0; j < V; j++) sums[j] = j == i ? sum : sums[j];
  }
}

// Tiles multiply padding like any other cell, so an infinite weight makes NaN of it. RETAKES mends that.
template <int COLUMNS, int CHANNELS, bool RETAKES = SKIP_PADDING, int V = COLUMNS * CHANNELS>
__device__ inline void finish(const Problem& p, const Target& target, Pack<Sum, V> sums, Pack<Residual, V> residual) {
  if constexpr (RETAKES) {
    retake<V>(sums.cells, [&](int i) -> Sum {
      if (i / CHANNELS >= target.columns || i % CHANNELS >= target.channels) return 0;
      const Pixel at = {target.at.n, target.at.d, target.at.h, target.at.w + i / CHANNELS};
      const Index channel = target.channel + i % CHANNELS;
      return window_sum(p, at, channel / p.outputs, channel % p.outputs);
    });
  }
  if constexpr (REDUCTION == Reduction::average) {
    const Sum rows = counted(p.d, target.at.d) * counted(p.h, target.at.h);
#pragma unroll
    for (int column = 0; column < COLUMNS; column++) {
      const Sum cells = rows * counted(p.w, target.at.w + column);
#pragma unroll
      for (int c = 0; c < CHANNELS; c++) sums[column * CHANNELS + c] /= cells;
    }
  }
  Pack<Bias, CHANNELS> bias;
  if constexpr (HAS_BIAS)
    bias = line<CHANNELS>(p.bias_pitch, target.channels).read(p.bias + target.channel * p.bias_pitch);
  Pack<Sum, CHANNELS> slopes{};
  if constexpr (ACTIVATION == Activation::leaky_relu)
    slopes = line<CHANNELS>(1, target.channels).read(p.slopes + target.channel);
  Pack<Y, V> results;
#pragma unroll
  for (int i = 0; i < V; i++) {
    if constexpr (HAS_BIAS) sums[i] += rounded(bias[i % CHANNELS]);
    if constexpr (HAS_RESIDUAL) sums[i] += rounded(residual[i]);
    results[i] = convert<Y>(activate(sums[i], slopes[i % CHANNELS]));
  }
  target.fragment<COLUMNS, CHANNELS>(p.y_strides).write(p.y + target.offset_in(p.y_strides), results);
}

// The block of threads finishes a tile of sums that it has left in shared memory, in the order of y's memory.
template <int COLUMNS, int CHANNELS, class TargetOf, class SumsOf>
__device__ __forceinline__ void finish_tile(const Problem& p, int items, TargetOf target_of, SumsOf sums_of) {
  move_items<HAS_RESIDUAL ? 2 : 1>(
      items, [&](int item) { return read_residual<COLUMNS, CHANNELS>(p, target_of(item)); },
      [&](int item, const Pack<Residual, COLUMNS * CHANNELS>& residual) {
        if (const Target target = target_of(item); target.channels > 0)
          finish<COLUMNS, CHANNELS>(p, target, sums_of(item, target), residual);
      });
}
