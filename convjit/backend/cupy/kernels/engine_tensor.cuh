// The dense kernel's tensor-core engine. A warp holds BANDS bands of 16 pixels, of all the tile's outputs.
//
// An instruction takes two slices. Pixels reach it through registers, since `load_matrices` takes any address for each
// one; mma and wgmma then differ only in how they get the weights. In all formats, lane 4r + c holds word c of a piece.
#pragma once

constexpr int WARPS = THREADS / 32, BANDS = TILE_PIXELS / (16 * WARPS), PAIRS = SLICES / 2, SUMS = TILE_OUTPUTS / 2;
constexpr Format FORMAT = same<Stored, Half> ? Format::half : same<Stored, BFloat> ? Format::bfloat : Format::tf32;

// 16 pixels of two slices.
struct Fragment {
  Word words[4], corrections[4];

  __device__ __forceinline__ void load(Word row) {
    load_matrices(words, row);
    if constexpr (FORMAT == Format::tf32) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float value = __uint_as_float(words[i]);
        const Split parts(value);
        words[i] = SPLIT ? __float_as_uint(parts.half_high) : to_tf32(value);
        if constexpr (SPLIT) corrections[i] = to_bfloat_pair(parts.scaled_low, parts.half);
      }
    }
  }
};

struct Engine {
  struct Carried {};

  const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * 16;
  Word offsets[BANDS];
  float sums[BANDS][SUMS] = {};

  __device__ __forceinline__ Engine(const Index* pixel_offsets, Carried&) {
#pragma unroll
    for (int band = 0; band < BANDS; band++) offsets[band] = pixel_offsets[first_row + band * 16 * WARPS + lane % 16];
  }

  __device__ __forceinline__ void add(const Step& step) {
    const Word base = shared_address(shared_memory());
    int slices[PAIRS];
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) slices[pair] = step.slice_offsets[2 * pair + lane / 16];
    const auto row = [&](int band, int pair) -> Word {
      return RAGGED && slices[pair] < 0 ? base : base + step.halo + offsets[band] + slices[pair];
    };
    // Tensor cores truncate as they add. So split products are summed there for one step only, and rounded in here.
    constexpr int TOGETHER = WARPGROUPS ? 1 : BANDS;
#pragma unroll
    for (int band = 0; band < BANDS; band += TOGETHER) {
      float part[TOGETHER][SUMS];
      float (*target)[SUMS] = SPLIT ? part : sums + band;
      if constexpr (WARPGROUPS) by_warpgroup(*target, base + step.weights, [&](int pair) { return row(band, pair); });
      else by_warp(target, base + step.weights, row);
      if constexpr (SPLIT) {
#pragma unroll
        for (int i = 0; i < TOGETHER * SUMS; i++)
          sums[band + i / SUMS][i % SUMS] += part[i / SUMS][i % SUMS] / SPLIT_SCALE;
      }
    }
  }

  __device__ __forceinline__ void put(float* result) {
#pragma unroll
    for (int band = 0; band < BANDS; band++)
#pragma unroll
      for (int i = 0; i < SUMS; i += 2) {
        const int row = first_row + band * 16 * WARPS + lane / 4 + i % 4 * 4, column = i / 4 * 8 + lane % 4 * 2;
        pack_at<2>(result + row * RESULT_PITCH + column) = {sums[band][i], sums[band][i + 1]};
      }
  }

  // The bytes from a step's weights to those of an output under a pair of slices.
  __device__ static constexpr Word weights_offset(int part, int pair, int output) {
    return ((part * SLICES + 2 * pair) * TILE_OUTPUTS + output) * 16;
  }

  template <class Row>
  __device__ __forceinline__ void by_warp(float (*target)[SUMS], Word weights, Row row) const {
    if constexpr (SPLIT) {
#pragma unroll
      for (int i = 0; i < BANDS * SUMS; i++) target[i / SUMS][i % SUMS] = 0;
    }
    weights += (lane / 8 % 2 * TILE_OUTPUTS + lane / 16 * 8 + lane % 8) * 16;
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
      Fragment pixels[BANDS];
#pragma unroll
      for (int band = 0; band < BANDS; band++) pixels[band].load(row(band, pair));
#pragma unroll
      for (int output = 0; output < TILE_OUTPUTS; output += 16)
#pragma unroll
        for (int part = PARTS - 1; part >= 0; part--) {
          Word words[4];
          load_matrices(words, weights + weights_offset(part, pair, output));
#pragma unroll
          for (int i = 0; i < 2 * BANDS; i++) {
            float* four = target[i / 2] + output / 2 + i % 2 * 4;
            if (part) warp_multiply<Format::bfloat>(four, pixels[i / 2].corrections, words + i % 2 * 2);
            else warp_multiply<FORMAT>(four, pixels[i / 2].words, words + i % 2 * 2);
          }
        }
    }
  }

  // A warpgroup waits for each batch of products, and leaves the tensor cores to another while it loads the next.
  template <class Row>
  __device__ __forceinline__ static void by_warpgroup(float (&target)[SUMS], Word weights, Row row) {
    // In units of 16 bytes: the address, then the steps to the second slice and to the next eight outputs.
    const unsigned long long descriptor = (weights & 0x3ffff) / 16 | TILE_OUTPUTS << 16 | 8ull << 32;
#pragma unroll
    for (int first = 0; first < PAIRS; first += BATCH) {
      Fragment pixels[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH && first + i < PAIRS; i++) pixels[i].load(row(first + i));
#pragma unroll
      for (int i = 0; i < 4 * BATCH && first + i / 4 < PAIRS; i++) {
        pin(pixels[i / 4].words[i % 4]);
        if constexpr (SPLIT) pin(pixels[i / 4].corrections[i % 4]);
      }
#pragma unroll
      for (int part = PARTS - 1; part >= 0; part--) {  // the small terms first
        fence_registers();
#pragma unroll
        for (int i = 0; i < BATCH && first + i < PAIRS; i++)
#pragma unroll
          for (int output = 0; output < TILE_OUTPUTS; output += 64) {
            const unsigned long long b = descriptor + weights_offset(part, first + i, output) / 16;
            if (part) start_product<Format::bfloat>(target + output / 2, pixels[i].corrections, b, first + i > 0);
            else start_product<FORMAT>(target + output / 2, pixels[i].words, b, true);
          }
      }
      await_products();
#pragma unroll
      for (float& sum : target) pin(sum);
    }
  }
};
