// Few channels to a group: images, signals, planar depthwise layers and pools, and large or separable filters.
//
// A block stages the halo of a patch as one plane a channel, whatever x's layout. Each thread then slides along a row,
// with RUN adjacent pixels of OUTPUTS channels in registers. The sums go back through shared memory, to be written in
// y's order. The filter's rows and columns are constants; the patch is not, so a new size compiles nothing.
#include "finish.cuh"
#include "reduce.cuh"

struct Spot {
  int channel, row, column;
};

__device__ inline Sum* shared_cells() { return (Sum*)shared_memory(); }

// Planes in shared memory, and the walk over them, a fragment at a time, that follows global memory.
struct Planes {
  Index start, pitch, plane, items;
  Divisor inner, middle;

  // Shifting every fourth plane spreads both eight adjacent channels and eight adjacent quads of them over all banks.
  __device__ int at(int channel, int row, int column) const {
    return int(start) + channel * int(plane) + (channel & ~3) + row * int(pitch) + column;
  }

  // From a fragment's first channel to its channel c. A fragment is within one quad of channels.
  __device__ int skip(int c) const { return c * int(plane); }

  template <int COLUMNS, int CHANNELS>
  __device__ Spot spot(int item) const {
    const int first = take(item, inner), second = take(item, middle);
    return COLUMNS == 1 ? Spot{first * CHANNELS, item, second} : Spot{item * CHANNELS, second, first * COLUMNS};
  }
};

struct Arguments {
  Problem problem;
  Divisor output_tiles, group_tiles, column_tiles, row_tiles, depths;  // the digits of a block's number
  Divisor near_groups, rows, runs, slots;                              // of a thread's; what is left is a group too
  Divisor inputs, filters;         // staged at a time. A block with several groups holds all their inputs and outputs.
  Divisor halo_fragments, halo_rows;  // of one column
  Index groups;
  Index weights_start, slot_pitch;
  Planes halo, between, result;
};

constexpr int TAPS = FILTER_ROWS * FILTER_COLUMNS;

// What a block works on.
struct Tile {
  Pixel first;
  Index group, output;
  int groups;
};

// Weights lie as [group][slot][input][row][column][output], with rows WEIGHT_PITCH apart. A separable filter has its
// row kernel first, and then its column kernel.
__device__ inline int weights_of(const Arguments& a, int group, int slot, int input) {
  return int(a.weights_start) + (group * int(a.slots.value) + slot) * int(a.slot_pitch) +
         input * FILTER_ROWS * WEIGHT_PITCH;
}

__device__ __forceinline__ void stage_weights(const Arguments& a, const Tile& tile, Index depth_tap,
                                              Index first_input) {
  const Problem& p = a.problem;
  if constexpr (SEPARABLE) {
    Sum* weights = shared_cells() + weights_of(a, 0, 0, 0);
    for (int tap = threadIdx.x; tap < FILTER_COLUMNS; tap += blockDim.x) weights[tap] = factor(p, p.w, tap);
    for (int tap = threadIdx.x; tap < FILTER_ROWS; tap += blockDim.x)
      weights[WEIGHT_PITCH + tap] = factor(p, p.d, depth_tap) * factor(p, p.h, tap);
  } else if constexpr (WEIGHTED) {
    struct Weight {
      W weight;
      int place;
    };
    move_items<LOADS_IN_FLIGHT>(
        TAPS * int(a.filters.value),
        [&](int item) -> Weight {
          int filter = Word(item) / TAPS, tap = Word(item) % TAPS;
          if constexpr (!TAPS_INNER) filter = take(item, a.filters), tap = item;
          const int row = Word(tap) / FILTER_COLUMNS, column = Word(tap) % FILTER_COLUMNS, own = Word(filter) % OUTPUTS;
          int group = Word(filter) / OUTPUTS;
          const int slot = take(group, a.slots), input = take(group, a.inputs);
          const int place = weights_of(a, group, slot, input) + row * WEIGHT_PITCH + column * OUTPUTS + own;
          const Index output = tile.output + slot * OUTPUTS + own;
          if (group >= tile.groups || first_input + input >= p.inputs || output >= p.outputs) return {{}, place};
          return {weight_at(p, depth_tap, row, column, tile.group + group, first_input + input, output), place};
        },
        [&](int, const Weight& held) { shared_cells()[held.place] = rounded(held.weight); });
  }
}

template <int COLUMNS>
struct Held {
  Pack<X, COLUMNS * X_CHANNELS> cells;
  int place;  // negative if there are none
};

template <int COLUMNS>
__device__ __forceinline__ void put_fragment(const Planes& halo, const Held<COLUMNS>& held) {
  if (held.place < 0) return;
#pragma unroll
  for (int c = 0; c < X_CHANNELS; c++) {
    Pack<Sum, COLUMNS> cells;
#pragma unroll
    for (int i = 0; i < COLUMNS; i++) cells[i] = convert<Sum>(held.cells[i * X_CHANNELS + c]);
    pack_at<COLUMNS>(shared_cells() + held.place + halo.skip(c)) = cells;
  }
}

// The halo starts LEAD columns early, where that aligns its fragments. Those inside the input's rows come first, and
// then the few columns beside them, so that a warp does not pay for both.
__device__ __forceinline__ void stage_halo(const Arguments& a, const Tile& tile, Index depth_tap, Index first_input,
                                           int inputs) {
  const Problem& p = a.problem;
  const Index depth = source(p, p.d, position(p.d, tile.first.d, depth_tap));
  const Index top = position(p.h, tile.first.h, 0), left = position(p.w, tile.first.w, 0) - LEAD;
  const Index first_channel = tile.group * p.inputs + first_input;
  const int channels = tile.groups * inputs;
  const int pixels = at_most(a.runs.value * RUN, p.w.outputs - tile.first.w);
  const int end = LEAD + (pixels - 1) * COLUMN_STRIDE + (FILTER_COLUMNS - 1) * COLUMN_DILATION + 1;
  const int inside_from = at_most(end, max(-left, Index(0)));
  const int inside_to = max(at_most(end, max(p.w.inside / X_COLUMNS * X_COLUMNS - left, Index(0))), inside_from);
  move_items<LOADS_IN_FLIGHT>(
      a.halo.items,
      [&](int item) {
        const Spot spot = a.halo.spot<X_COLUMNS, X_CHANNELS>(item);
        Held<X_COLUMNS> held;
        held.place = -1;
        if (spot.channel >= channels || spot.column < inside_from || spot.column >= inside_to) return held;
        const Pixel at = {tile.first.n, depth, source(p, p.h, top + spot.row), left + spot.column};
        held.cells = read_inside<X_COLUMNS, X_CHANNELS>(p, at, first_channel + spot.channel, channels - spot.channel);
        held.place = a.halo.at(spot.channel, spot.row, spot.column);
        return held;
      },
      [&](int, const Held<X_COLUMNS>& held) { put_fragment(a.halo, held); });

  const int on_left = max(inside_from - LEAD, 0), right_from = max(inside_to, LEAD);
  move_items<(LOADS_IN_FLIGHT + 1) / 2>(
      (on_left + end - right_from) * int(a.halo_fragments.value * a.halo_rows.value),
      [&](int item) {
        const int channel = take(item, a.halo_fragments) * X_CHANNELS, row = take(item, a.halo_rows);
        const int column = item < on_left ? LEAD + item : right_from + item - on_left;
        Held<1> held;
        held.place = -1;
        if (channel >= channels) return held;
        const Pixel at = {tile.first.n, depth, source(p, p.h, top + row), left + column};
        held.cells = read_in_row<X_CHANNELS>(p, at, first_channel + channel, channels - channel);
        held.place = a.halo.at(channel, row, column);
        return held;
      },
      [&](int, const Held<1>& held) { put_fragment(a.halo, held); });
}

// Adds COUNT taps of a row, of which tap t of pixel r meets `cells[SKIP + r * STRIDE + t * DILATION]`.
template <int COUNT, int SKIP, int STRIDE, int DILATION>
__device__ __forceinline__ void add_taps(Sum* sums, const Sum* cells, const Sum* weights) {
  constexpr int QUADS = (SKIP + (RUN - 1) * STRIDE + (COUNT - 1) * DILATION) / 4 + 1;
  Pack<Sum, 4> window[QUADS];
#pragma unroll
  for (int i = 0; i < QUADS; i++) window[i] = pack_at<4>(cells + 4 * i);
  Pack<Sum, 4> quad = {};
#pragma unroll
  for (int i = 0; i < COUNT * OUTPUTS; i++) {
    if constexpr (COUNT * OUTPUTS == 1 && WEIGHTED) quad[0] = *weights;
    else if (WEIGHTED && i % 4 == 0) quad = pack_at<4>(weights + i);
    if (!counts(quad[i % 4])) continue;
#pragma unroll
    for (int r = 0; r < RUN; r++) {
      const int column = SKIP + r * STRIDE + i / OUTPUTS * DILATION;
      add_term(sums[i % OUTPUTS * RUN + r], window[column / 4][column % 4], quad[i % 4]);
    }
  }
}

template <int N>
__device__ __forceinline__ void add_row(Sum* sums, LongSums<N>& long_sums, const Sum* cells, const Sum* weights) {
  constexpr int WHOLE = FILTER_COLUMNS / SEGMENT * SEGMENT;
#pragma unroll 1
  for (int tap = 0; tap < WHOLE; tap += SEGMENT) {
    add_taps<SEGMENT, LEAD, COLUMN_STRIDE, COLUMN_DILATION>(sums, cells + tap * COLUMN_DILATION,
                                                            weights + tap * OUTPUTS);
    long_sums.carry(sums, SEGMENT);
  }
  if constexpr (WHOLE < FILTER_COLUMNS) {
    add_taps<FILTER_COLUMNS - WHOLE, LEAD, COLUMN_STRIDE, COLUMN_DILATION>(sums, cells + WHOLE * COLUMN_DILATION,
                                                                           weights + WHOLE * OUTPUTS);
    long_sums.carry(sums, SEGMENT);
  }
}

__device__ __forceinline__ void put_run(int place, const Sum* sums) {
#pragma unroll
  for (int r = 0; r < RUN; r += 4)
    pack_at<4>(shared_cells() + place + r) = {sums[r], sums[r + 1], sums[r + 2], sums[r + 3]};
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, BLOCKS_ASKED) stencil(const __grid_constant__ Arguments a) {
  const Problem& p = a.problem;
  Tile tile;
  int rest = blockIdx.x;
  tile.output = take(rest, a.output_tiles) * a.slots.value * OUTPUTS;
  tile.group = take(rest, a.group_tiles) * a.groups;
  tile.groups = at_most(a.groups, p.groups - tile.group);
  tile.first.w = take(rest, a.column_tiles) * a.runs.value * RUN;
  tile.first.h = take(rest, a.row_tiles) * a.rows.value;
  tile.first.d = take(rest, a.depths);
  tile.first.n = rest;

  rest = threadIdx.x;
  const int near_group = take(rest, a.near_groups), row = take(rest, a.rows), column = take(rest, a.runs) * RUN;
  const int slot = take(rest, a.slots), group = near_group + rest;
  const int row_stride = p.h.stride, row_dilation = p.h.dilation;

  Sum sums[OUTPUTS * RUN];
#pragma unroll
  for (Sum& sum : sums) sum = empty_sum();
  LongSums<OUTPUTS * RUN> long_sums;
#pragma unroll 1
  for (Index depth_tap = 0; depth_tap < (STAGES_ONCE ? 1 : p.d.kernel); depth_tap++) {
#pragma unroll 1
    for (Index first_input = 0; first_input < (STAGES_ONCE ? 1 : p.inputs);
         first_input += STAGES_ONCE ? 1 : a.inputs.value) {
      const int inputs = STAGES_ONCE ? 1 : at_most(a.inputs.value, p.inputs - first_input);
      stage_weights(a, tile, depth_tap, first_input);
      stage_halo(a, tile, depth_tap, first_input, inputs);
      __syncthreads();
      if constexpr (SEPARABLE) {
        const Sum* weights = shared_cells() + weights_of(a, 0, 0, 0);
#pragma unroll 1
        for (int r = row; r < a.halo_rows.value; r += a.rows.value) {
          Sum along_row[RUN] = {};
          LongSums<RUN> long_row;
          add_row(along_row, long_row, shared_cells() + a.halo.at(group, r, column * COLUMN_STRIDE), weights);
          long_row.settle(along_row);
          put_run(a.between.at(group, r, column), along_row);
        }
        __syncthreads();
#pragma unroll 4
        for (int tap = 0; tap < FILTER_ROWS; tap++) {
          const Sum* cells = shared_cells() + a.between.at(group, row * row_stride + tap * row_dilation, column);
          add_taps<1, 0, 1, 1>(sums, cells, weights + WEIGHT_PITCH + tap);
          long_sums.carry(sums, 1);
        }
      } else {
#pragma unroll 1
        for (int input = 0; input < inputs; input++) {
          const Sum* cells =
              shared_cells() + a.halo.at(group * inputs + input, row * row_stride, column * COLUMN_STRIDE);
          const Sum* weights = shared_cells() + weights_of(a, group, slot, input);
#pragma unroll(TAPS * OUTPUTS * RUN <= 256 ? FILTER_ROWS : 1)
          for (int tap = 0; tap < FILTER_ROWS; tap++)
            add_row(sums, long_sums, cells + tap * row_dilation * int(a.halo.pitch), weights + tap * WEIGHT_PITCH);
        }
      }
      __syncthreads();
    }
  }
  long_sums.settle(sums);

#pragma unroll
  for (int own = 0; own < OUTPUTS; own++)
    put_run(a.result.at((group * int(a.slots.value) + slot) * OUTPUTS + own, row, column), sums + own * RUN);
  __syncthreads();
  const Index first_channel = tile.group * p.outputs + tile.output;
  const int channels = tile.groups * at_most(a.slots.value * OUTPUTS, p.outputs - tile.output);
  finish_tile<Y_COLUMNS, Y_CHANNELS>(
      p, a.result.items,
      [&](int item) -> Target {
        const Spot spot = a.result.spot<Y_COLUMNS, Y_CHANNELS>(item);
        const Pixel at = {tile.first.n, tile.first.d, tile.first.h + spot.row, tile.first.w + spot.column};
        const bool exists = at.h < p.h.outputs && at.w < p.w.outputs;
        return {at, first_channel + spot.channel, at_most(Y_COLUMNS, p.w.outputs - at.w),
                exists ? channels - spot.channel : 0};
      },
      [&](int item, const Target&) {
        const Spot spot = a.result.spot<Y_COLUMNS, Y_CHANNELS>(item);
        const Sum* first = shared_cells() + a.result.at(spot.channel, spot.row, spot.column);
        Pack<Sum, Y_COLUMNS * Y_CHANNELS> fragment;
#pragma unroll
        for (int c = 0; c < Y_CHANNELS; c++) {
          const Pack<Sum, Y_COLUMNS> cells = pack_at<Y_COLUMNS>(first + a.result.skip(c));
#pragma unroll
          for (int i = 0; i < Y_COLUMNS; i++) fragment[i * Y_CHANNELS + c] = cells[i];
        }
        return fragment;
      });
}
