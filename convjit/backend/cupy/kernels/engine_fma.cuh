// The dense kernel's engine of plain multiply-adds. A thread holds PIXELS pixels of OUTPUTS outputs.
#pragma once

struct Engine {
  static constexpr int OUTPUT_LANES = TILE_OUTPUTS / OUTPUTS, PIXEL_LANES = THREADS / OUTPUT_LANES;
  static constexpr int RESULT_PITCH = TILE_OUTPUTS + 4;

  using Carried = LongSums<PIXELS * OUTPUTS>;  // kept apart, or the sums would go to local memory with it

  // Adjacent lanes share their weights, and every second lane its pixels: that halves the cost of a 16-byte load.
  const int output_lane = threadIdx.x / 2 % OUTPUT_LANES;
  const int pixel_lane = threadIdx.x % 2 + threadIdx.x / (2 * OUTPUT_LANES) * 2;
  int offsets[PIXELS];
  Sum sums[PIXELS * OUTPUTS] = {};
  Carried& long_sums;

  __device__ __forceinline__ Engine(const Index* pixel_offsets, Carried& long_sums) : long_sums(long_sums) {
#pragma unroll
    for (int i = 0; i < PIXELS; i++) offsets[i] = pixel_offsets[pixel_lane + i * PIXEL_LANES];
  }

  __device__ __forceinline__ void add(const KTile& k_tile) {
    const Piece* weights = (const Piece*)(shared_memory() + k_tile.weights) + output_lane;
    int next = k_tile.slice_offsets[0];
#pragma unroll(PIXELS < 8 ? 2 : 1)
    for (int slice = 0; slice < SLICES && next >= 0; slice++, weights += TILE_OUTPUTS) {
      const char* halo = shared_memory() + (k_tile.halo + next);
      next = k_tile.slice_offsets[slice + 1];  // the table has an entry to spare
      Piece cells[PIXELS];
#pragma unroll
      for (int i = 0; i < PIXELS; i++) cells[i] = *(const Piece*)(halo + offsets[i]);
#pragma unroll
      for (int j = 0; j < OUTPUTS; j++) {
        const Piece piece = weights[j * OUTPUT_LANES];
#pragma unroll
        for (int input = 0; input < PIECE; input++)
#pragma unroll
          for (int i = 0; i < PIXELS; i++) sums[i * OUTPUTS + j] += cells[i][input] * piece[input];
      }
    }
    long_sums.carry(sums, SLICES * PIECE);
  }

  // A thread's outputs lie apart, so they pass through shared memory.
  __device__ __forceinline__ void finish(const Arguments& a, const Tile& tile) {
    Sum* result = (Sum*)shared_memory();
    __syncthreads();
    long_sums.settle(sums);
#pragma unroll
    for (int i = 0; i < PIXELS; i++)
#pragma unroll
      for (int j = 0; j < OUTPUTS; j++)
        result[(pixel_lane + i * PIXEL_LANES) * RESULT_PITCH + output_lane + j * OUTPUT_LANES] = sums[i * OUTPUTS + j];
    __syncthreads();
    const auto row_of = [](Word item) {
      return Y_ALONG_CHANNELS ? item / (TILE_OUTPUTS / Y_WIDTH) : item % TILE_PIXELS;
    };
    const auto column_of = [](Word item) {
      return int(Y_ALONG_CHANNELS ? item % (TILE_OUTPUTS / Y_WIDTH) : item / TILE_PIXELS) * Y_WIDTH;
    };
    finish_tile<1, Y_WIDTH>(
        a.problem, TILE_PIXELS * TILE_OUTPUTS / Y_WIDTH,
        [&](int item) { return tile.target(a.problem, tile.pixel(a, row_of(item)), column_of(item), Y_WIDTH); },
        [&](int item, const Target&) {
          return pack_at<Y_WIDTH>(result + (row_of(item) * RESULT_PITCH + column_of(item)));
        });
  }
};
