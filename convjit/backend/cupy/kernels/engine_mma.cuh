// The dense kernel's tensor-core engine. Operands reach it through `load_matrices`, which takes any address for each
// pixel. In all formats, lane 4r + c holds word c of a piece.
#pragma once
#include "tensor.cuh"

struct Engine : TensorSums<THREADS / 32> {
  struct Carried {};

  const int lane = threadIdx.x % 32;
  Word offsets[STRIPES];

  __device__ __forceinline__ Engine(const Index* pixel_offsets, Carried&) {
#pragma unroll
    for (int stripe = 0; stripe < STRIPES; stripe++)
      offsets[stripe] = pixel_offsets[(stripe * THREADS + threadIdx.x) / 32 * 16 + lane % 16];
  }

  __device__ __forceinline__ void add(const KTile& k_tile) {
    const Word base = shared_address(shared_memory());
    const Word weights = base + k_tile.weights + (lane / 8 % 2 * SLICE_PIECES + lane / 16 * 8 + lane % 8) * 16;
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
      const int slice = k_tile.slice_offsets[2 * pair + lane / 16];
      Word pixels[STRIPES][PARTS][4];
#pragma unroll
      for (int i = 0; i < STRIPES * PARTS; i++) {
        const Word offset = k_tile.halo + i % PARTS * k_tile.low_part + offsets[i / PARTS] + slice;
        load_matrices(pixels[i / PARTS][i % PARTS], base + (RAGGED && slice < 0 ? 0 : offset));
      }
#pragma unroll
      for (int column = 0; column < SLICE_PIECES; column += 16) {
        Word words[4];
        load_matrices(words, weights + (2 * pair * SLICE_PIECES + column) * 16);
#pragma unroll
        for (int i = 0; i < 2 * STRIPES; i++) {
          float* four = products[i / 2] + column / 2 + i % 2 * 4;
          warp_multiply<FORMAT>(four, pixels[i / 2][0], words + i % 2 * 2);
          if (SPLIT && column >= HIGH)
            warp_multiply<FORMAT>(four - HIGH / 2, pixels[i / 2][PARTS - 1], words + i % 2 * 2);
        }
      }
    }
    end_k_tile();
  }
};
