// The dense kernel's tensor-core engine. Operands reach it through `load_matrices`, which takes any address for each
// pixel. In all formats, lane 4r + c holds word c of a piece.
#pragma once
#include "tensor.cuh"

struct Engine : TensorSums<THREADS / 32> {
  struct Carried {};

  const int lane = threadIdx.x % 32;
  Word offsets[BANDS];

  __device__ __forceinline__ Engine(const Index* pixel_offsets, Carried&) {
#pragma unroll
    for (int band = 0; band < BANDS; band++)
      offsets[band] = pixel_offsets[(band * THREADS + threadIdx.x) / 32 * 16 + lane % 16];
  }

  __device__ __forceinline__ void add(const Step& step) {
    const Word base = shared_address(shared_memory());
    const Word weights = base + step.weights + (lane / 8 % 2 * SLICE_PIECES + lane / 16 * 8 + lane % 8) * 16;
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
      const int slice = step.slice_offsets[2 * pair + lane / 16];
      Word pixels[BANDS][PARTS][4];
#pragma unroll
      for (int i = 0; i < BANDS * PARTS; i++) {
        const Word offset = step.halo + i % PARTS * step.low_part + offsets[i / PARTS] + slice;
        load_matrices(pixels[i / PARTS][i % PARTS], base + (RAGGED && slice < 0 ? 0 : offset));
      }
#pragma unroll
      for (int column = 0; column < SLICE_PIECES; column += 16) {
        Word words[4];
        load_matrices(words, weights + (2 * pair * SLICE_PIECES + column) * 16);
#pragma unroll
        for (int i = 0; i < 2 * BANDS; i++) {
          float* four = products[i / 2] + column / 2 + i % 2 * 4;
          warp_multiply<FORMAT>(four, pixels[i / 2][0], words + i % 2 * 2);
          if (SPLIT && column >= HIGH)
            warp_multiply<FORMAT>(four - HIGH / 2, pixels[i / 2][PARTS - 1], words + i % 2 * 2);
        }
      }
    }
    end_step();
  }
};
