// What every kernel is told. gpu/arguments.py writes both parts: variant.cuh, with the types and the names in capitals
// that no header defines, and the fields of `Problem`, in this order.
#pragma once
#include "numbers.cuh"

enum class Reduction { multiply, average, maximum, minimum };
enum class Activation {
  none, relu, relu6, leaky_relu, elu, gelu, silu, sigmoid, tanh, hardswish, hardsigmoid, negative, square, sqrt
};

#include "variant.cuh"

// The blocks that a kernel asks to have on a multiprocessor. The compiler relaxes that rather than spill registers.
constexpr int BLOCKS_ASKED = RESIDENT > RELAXED ? RESIDENT - RELAXED : 1;

// Division by `value` as a multiplication, for numbers under 2^31.
struct Divisor {
  Index value, negative, magic, shift;
};

// Takes the lowest digit, in base `divisor`, off `number`.
template <class T>
__device__ inline T take(T& number, const Divisor& divisor) {
  const T whole = number;
  if constexpr (sizeof(T) == 4) number = (unsigned long long)Word(whole) * Word(divisor.magic) >> Word(divisor.shift);
  else number = whole / divisor.value;
  return whole + number * T(divisor.negative);
}

struct Axis {
  Index kernel, stride, dilation, before, outputs;
  Index inside;                           // positions from 0 up to here read themselves
  Index before_entry, after_entry, last;  // what others add to find their entry of `Problem::borders`; its last one
  Index counted_from, counted_to;         // the positions that an average counts
  Index separable, factor, factor_pitch;   // whether it has a 1-D kernel of its own, and where in the weights
};

// Strides, in cells.
struct Strides {
  Index n, d, h, w, channel;
};
struct WeightStrides {
  Index d, h, w, group, input, output;
};

struct Pixel {
  Index n, d, h, w;
};

struct Problem {
  const X* x;
  W* weights;
  const Bias* bias;
  const Residual* residual;
  Y* y;
  void* scratch;
  const X* fill;                         // a row of channels each for ZERO, CONSTANT and IGNORED cells
  const Index* borders;                  // the source index, or the marker, of each position outside the input
  const Index* tables;                   // the kernel's own
  const Sum* slopes;                     // of a leaky activation, for each output channel
  Index batch, groups, inputs, outputs;  // inputs and outputs of one group
  Axis d, h, w;
  Strides x_strides, y_strides, residual_strides;
  WeightStrides weight_strides;
  Index bias_pitch;
};

__device__ inline Index offset(const Strides& strides, const Pixel& at) {
  return at.n * strides.n + at.d * strides.d + at.h * strides.h + at.w * strides.w;
}

// The cells that a thread moves at once: COLUMNS pixels of CHANNELS channels, of which the first `columns` and
// `channels` exist. It moves as one pack where its place in global memory allows, and otherwise cell by cell.
template <int COLUMNS, int CHANNELS>
struct Fragment {
  static constexpr int V = COLUMNS * CHANNELS;
  Index column_pitch, channel_pitch;
  int columns, channels;

  template <class T>
  __device__ bool is_pack(const T* first) const {
    const bool whole_columns = COLUMNS == 1 || (column_pitch == CHANNELS && columns >= COLUMNS);
    const bool whole_channels = CHANNELS == 1 || (channel_pitch == 1 && channels >= CHANNELS);
    return V > 1 && whole_columns && whole_channels && is_aligned<V>(first);
  }

  __device__ bool exists(int i) const {
    return (i < CHANNELS || i / CHANNELS < columns) && (i % CHANNELS == 0 || i % CHANNELS < channels);
  }

  __device__ Index offset(int i) const { return i / CHANNELS * column_pitch + i % CHANNELS * channel_pitch; }

  // The first cell must exist. Those that do not are zero.
  template <class T>
  __device__ Pack<T, V> read(const T* first) const {
    if (is_pack(first)) return pack_at<V>(first);
    Pack<T, V> pack = {};
#pragma unroll
    for (int i = 0; i < V; i++)
      if (exists(i)) pack[i] = first[offset(i)];
    return pack;
  }

  template <class T>
  __device__ void write(T* first, const Pack<T, V>& pack) const {
    if (is_pack(first)) {
      pack_at<V>(first) = pack;
      return;
    }
#pragma unroll
    for (int i = 0; i < V; i++)
      if (exists(i)) first[offset(i)] = pack[i];
  }
};

// The first `count` of V cells that lie `pitch` apart.
template <int V>
__device__ inline Fragment<1, V> line(Index pitch, int count) {
  return {0, pitch, 1, count};
}

// How many of the next `most` cells exist, when `left` do.
__device__ inline int at_most(int most, Index left) { return left < most ? left : most; }

// Weights, bias and residual pass through the operand type on their way into a sum.
template <class T>
__device__ inline Sum rounded(T value) {
  return convert<Sum>(convert<Operand>(value));
}

__device__ inline W& weight_at(const Problem& p, Index d, Index h, Index w, Index group, Index input, Index output) {
  const WeightStrides& s = p.weight_strides;
  return p.weights[d * s.d + h * s.h + w * s.w + group * s.group + input * s.input + output * s.output];
}

__device__ inline Sum factor(const Problem& p, const Axis& axis, Index tap) {
  return axis.separable ? rounded(p.weights[axis.factor + tap * axis.factor_pitch]) : Sum(1);
}

// A team of threads visits `items`, each thread starting DEPTH loads before it needs the first.
template <int DEPTH, class Load, class Store>
__device__ __forceinline__ void move_items(int items, Load load, Store store, int member = threadIdx.x,
                                           int team = blockDim.x) {
#pragma unroll 1
  for (int first = member; first < items; first += DEPTH * team) {
    decltype(load(0)) held[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; i++)
      if (int item = first + i * team; item < items) held[i] = load(item);
#pragma unroll
    for (int i = 0; i < DEPTH; i++)
      if (int item = first + i * team; item < items) store(item, held[i]);
  }
}
