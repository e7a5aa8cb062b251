// The sums that tensor cores leave in a thread's registers, and their way from there to y.
//
// A warp holds STRIPES stripes of 16 pixels, of all the tile's outputs. Of each eight columns of a stripe, lane 4r + c
// has columns 2c and 2c + 1 of row r, and then those of row r + 8. An instruction takes a *pair* of slices.
#pragma once
#include "tile.cuh"

constexpr int PAIRS = SLICES / 2, SUMS = TILE_OUTPUTS / 2;
constexpr Format FORMAT = same<Stored, Half> ? Format::half : same<Stored, BFloat> ? Format::bfloat : Format::tf32;

template <int WARPS>
struct TensorSums {
  static constexpr int STRIPES = TILE_PIXELS / (16 * WARPS), ROWS = 2 * STRIPES, ROW_SUMS = SUMS / 2;

  float products[STRIPES][PARTS * SUMS] = {};  // what the tensor cores add to; a split product's correction comes first
  float totals[STRIPES][SPLIT ? SUMS : 1] = {};

  // Tensor cores truncate as they add. So after each k-tile a split product moves into the totals, and what that
  // addition rounds away is left as the start of the next k-tile's.
  __device__ __forceinline__ void end_k_tile() {
#pragma unroll
    for (int i = 0; SPLIT && i < STRIPES * SUMS; i++) {
      float &part = products[i / SUMS][HIGH / 2 + i % SUMS], &total = totals[i / SUMS][i % SUMS];
      const float taken = total + part - total;
      total += taken, part -= taken;  // in place, since there are no registers to spare
    }
  }

  __device__ __forceinline__ void finish(const Arguments& a, const Tile& tile) {
    float sums[ROWS * ROW_SUMS];  // row by row, in the order of their outputs
#pragma unroll
    for (int i = 0; i < ROWS * ROW_SUMS; i++) {
      const int row = i / ROW_SUMS, stripe = row / 2, place = i % ROW_SUMS / 2 * 4 + row % 2 * 2 + i % 2;
      sums[i] = products[stripe][HIGH / 2 + place];
      if constexpr (SPLIT)
        sums[i] = sums[i] + products[stripe][place] / CORRECTION_SCALE + totals[stripe][SPLIT * place];
    }
#pragma unroll 1
    for (int row = 0; row < ROWS; row++) {
      const int in_stripe = row % 2 * 8 + threadIdx.x % 32 / 4;
      finish_row(a.problem, tile, tile.pixel(a, (row / 2 * WARPS + threadIdx.x / 32) * 16 + in_stripe), sums);
#pragma unroll
      for (int i = ROW_SUMS; i < ROWS * ROW_SUMS; i++) sums[i - ROW_SUMS] = sums[i];  // so one row's code serves all
    }
  }

  __device__ __forceinline__ static void finish_row(const Problem& p, const Tile& tile, const Pixel& at, float* sums) {
    Word first = threadIdx.x % 4 * RUN;
    pin(first);  // or the offsets of all runs would be kept from row to row, in registers that are not there
    const auto output = [&](int sum) -> int { return first + sum / RUN * 4 * RUN + sum % RUN; };
    const auto target = [&](int run) { return tile.target(p, at, output(run * RUN), RUN); };
    if (target(0).channels <= 0) return;
    if constexpr (SPLIT || SKIP_PADDING) {  // splitting, too, makes NaN of infinities
      retake<ROW_SUMS>(sums, [&](int i) -> Sum {
        const Index own = Index(tile.output_tile) * TILE_OUTPUTS + output(i);
        return own < p.outputs ? window_sum(p, at, tile.group, own) : 0;
      });
    }
    // y may be the residual, so no load could pass a store. Several are therefore started together.
    constexpr int RUNS = ROW_SUMS / RUN, TOGETHER = RUNS < 4 ? RUNS : 4;
    Pack<Residual, RUN> residuals[TOGETHER];
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
#pragma unroll
      for (int i = 0; run % TOGETHER == 0 && i < TOGETHER; i++)
        residuals[i] = read_residual<1, RUN>(p, target(run + i));
      Pack<Sum, RUN> pack;
#pragma unroll
      for (int i = 0; i < RUN; i++) pack[i] = sums[run * RUN + i];
      if (target(run).channels > 0) ::finish<1, RUN, false>(p, target(run), pack, residuals[run % TOGETHER]);
    }
  }
};
