// The weight gradient for many channels: a matrix product that runs over the pixels.
//
// A block takes SLICES slices (four inputs under one tap) by TILE_OUTPUTS outputs, over its share of the pixels, and
// writes partial sums for add_partials.cu. A thread holds two slices of OUTPUTS outputs. While one k-tile of K_TILE
// pixels is multiplied, the next waits in registers.
#include "reduce.cuh"

constexpr int LANES = THREADS / K_TILE, X_QUADS = SLICES / LANES, Y_QUADS = TILE_OUTPUTS / 4 / LANES;
constexpr int OUTPUT_LANES = TILE_OUTPUTS / OUTPUTS, SLICE_LANES = SLICES / 2;
static_assert(OUTPUT_LANES * SLICE_LANES == THREADS);

using Quad = Pack<Sum, 4>;
struct Slice {
  Index d, h, w, input;
};  // the tap's distance from the window's corner

struct Shared {
  Quad x[2][K_TILE][SLICES + 1], dy[2][K_TILE][TILE_OUTPUTS / 4 + 1];
  Slice slices[SLICES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Arguments {
  Problem problem;
  Divisor output_tiles, slice_tiles, groups;  // the digits of a block's number; what is left is its share
  Divisor quads, filter_columns, filter_rows;
  Divisor columns, rows, depths;
  Index slices, pixels, share, weights;
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_ASKED)
    dense_gradient(const __grid_constant__ Arguments a) {
  const Problem& p = a.problem;
  Shared& shared = *(Shared*)shared_memory();
  int rest = blockIdx.x;
  const Index first_output = Index(take(rest, a.output_tiles)) * TILE_OUTPUTS;
  const Index first_slice = Index(take(rest, a.slice_tiles)) * SLICES, group = take(rest, a.groups);
  const Index first_pixel = rest * a.share, last_pixel = min(first_pixel + a.share, a.pixels);
  if (threadIdx.x < SLICES) {
    Index d = min(first_slice + Index(threadIdx.x), a.slices - 1);
    const Index input = take(d, a.quads) * 4, w = take(d, a.filter_columns), h = take(d, a.filter_rows);
    shared.slices[threadIdx.x] = {d * p.d.dilation, h * p.h.dilation, w * p.w.dilation, input};
  }
  __syncthreads();

  const int own_pixel = X_ALONG_CHANNELS ? threadIdx.x / LANES : threadIdx.x % K_TILE;
  const int lane = X_ALONG_CHANNELS ? threadIdx.x % LANES : threadIdx.x / K_TILE;
  Pack<X, 4> next_x[X_QUADS];
  Pack<Y, 4> next_dy[Y_QUADS];
  const auto load = [&](Index pixel) {
    const bool exists = pixel < last_pixel;
    const Index w = take(pixel, a.columns), h = take(pixel, a.rows), d = take(pixel, a.depths), n = pixel;
    const Pixel corner = {n, position(p.d, d, 0), position(p.h, h, 0), position(p.w, w, 0)};
#pragma unroll
    for (int i = 0; i < X_QUADS; i++) {
      next_x[i] = {};
      if (!exists) continue;
      const Slice slice = shared.slices[lane + i * LANES];
      const Index cell = locate(p, {n, corner.d + slice.d, corner.h + slice.h, corner.w + slice.w});
      next_x[i] = read_channels<4>(p, cell, group * p.inputs + slice.input, at_most(4, p.inputs - slice.input));
    }
#pragma unroll
    for (int i = 0; i < Y_QUADS; i++) {
      const Index output = first_output + (lane + i * LANES) * 4;
      next_dy[i] = {};
      if (!exists || output >= p.outputs) continue;
      const Y* first = p.y + (offset(p.y_strides, {n, d, h, w}) + (group * p.outputs + output) * p.y_strides.channel);
      next_dy[i] = line<4>(p.y_strides.channel, at_most(4, p.outputs - output)).read(first);
    }
  };

  // Adjacent lanes share their outputs, and every second lane its slices: that halves the cost of a 16-byte load.
  const int output_lane = threadIdx.x / 2 % OUTPUT_LANES;
  const int slice_lane = threadIdx.x % 2 + threadIdx.x / (2 * OUTPUT_LANES) * 2;
  Sum sums[8 * OUTPUTS] = {};
  LongSums<8 * OUTPUTS> long_sums;
  int buffer = 0;
#pragma unroll 1
  for (Index pixel = first_pixel; pixel < last_pixel + K_TILE; pixel += K_TILE, buffer ^= 1) {
    load(pixel + own_pixel);
    if (pixel > first_pixel) {
#pragma unroll 4
      for (int k = 0; k < K_TILE; k++) {
        Quad x[2], dy[OUTPUTS / 4];
#pragma unroll
        for (int i = 0; i < 2; i++) x[i] = shared.x[buffer ^ 1][k][slice_lane + i * SLICE_LANES];
#pragma unroll
        for (int j = 0; j < OUTPUTS / 4; j++) dy[j] = shared.dy[buffer ^ 1][k][output_lane + j * OUTPUT_LANES];
#pragma unroll
        for (int i = 0; i < 8; i++)
#pragma unroll
          for (int j = 0; j < OUTPUTS; j++) sums[i * OUTPUTS + j] += x[i / 4][i % 4] * dy[j / 4][j % 4];
      }
      long_sums.carry(sums, K_TILE);
    }
#pragma unroll
    for (int i = 0; i < X_QUADS; i++) shared.x[buffer][own_pixel][lane + i * LANES] = convert_each<Sum>(next_x[i]);
#pragma unroll
    for (int i = 0; i < Y_QUADS; i++)
      shared.dy[buffer][own_pixel][lane + i * LANES] = convert_each<Sum>(convert_each<Operand>(next_dy[i]));
    __syncthreads();
  }
  long_sums.settle(sums);

  Sum* partials = (Sum*)p.scratch + rest * a.weights;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    Index tap = first_slice + slice_lane + i / 4 * SLICE_LANES;
    if (tap >= a.slices) continue;
    const Index input = take(tap, a.quads) * 4 + i % 4;
#pragma unroll
    for (int j = 0; j < OUTPUTS; j += 4) {
      const Index output = first_output + (output_lane + j / 4 * OUTPUT_LANES) * 4;
      const Sum* four = sums + i * OUTPUTS + j;
      if (input < p.inputs && output < p.outputs)
        line<4>(1, at_most(4, p.outputs - output))
            .write(partials + (((tap * p.groups + group) * p.inputs + input) * p.outputs + output),
                   Quad{four[0], four[1], four[2], four[3]});
    }
  }
}
