// Tiles on Hopper's tensor cores. One block stays on each multiprocessor and takes tile after tile.
//
//   warps 0-7   two warpgroups multiply, both operands straight from shared memory, and store their own sums
//   warps 8-10  stage halos    -> a ring of chunks -> the warpgroups
//   warp 11     copies weights -> a ring of k-tiles  -> the warpgroups
//
// An instruction's 64 pixels are eight *lines* of eight adjacent cells, evenly spaced, so a tap only moves its address.
#include "tensor.cuh"

constexpr int MULTIPLIERS = 256, STAGERS = 96;
static_assert(THREADS == MULTIPLIERS + STAGERS + 32);
using Sums = TensorSums<MULTIPLIERS / 32>;

// Each of the three warpgroups starts with 168 registers a thread, and they then share them out anew.
constexpr int STAGER_REGISTERS = 3 * 168 - 2 * MULTIPLIER_REGISTERS;

// One thread's place in a ring of buffers. Each has a barrier that says it is full, and one that says it is empty.
struct Ring {
  static constexpr int BYTES = MOST_STAGES * 16;
  Word barriers;
  int stages, stage = 0;
  Word lap = 0;

  __device__ Word full() const { return barriers + stage * 16; }
  __device__ Word empty() const { return full() + 8; }
  __device__ void await_full() const { await_barrier(full(), lap); }
  __device__ void await_empty() const { await_barrier(empty(), lap ^ 1); }  // passes at once on the first lap

  __device__ void advance() {
    if (++stage == stages) stage = 0, lap ^= 1;
  }

  __device__ void set_up(int fillers) const {
    for (Ring each = *this; each.lap == 0; each.advance())
      make_barrier(each.full(), fillers), make_barrier(each.empty(), MULTIPLIERS);
  }
};

// Where the ring has room, a chunk is handed over only once the next is on its way, so memory is never left idle.
__device__ __forceinline__ void stage_halos(const Arguments& a, Ring started) {
  const Stager<STAGERS> stager = {a, int(threadIdx.x) - MULTIPLIERS};
  const bool looks_ahead = stager.copies() && a.halo_stages > 2;
  Ring arrived = started;
  const auto hand_over = [&] {
    stager.complete(arrived.stage);
    fence_shared();
    arrive(arrived.full());
    arrived.advance();
  };
#pragma unroll 1
  for (Index number = blockIdx.x; number < a.tiles; number += gridDim.x) {
    const Tile tile(a, number);
    stager.find_cells(tile);
    meet<STAGERS>();
#pragma unroll 1
    for (Index chunk = 0; chunk < a.chunks; chunk++, started.advance()) {
      started.await_empty();
      stager.start(tile, chunk, started.stage);
      looks_ahead ? await_earlier_copies() : await_copies();
      if (!looks_ahead || arrived.stage != started.stage) hand_over();
    }
    meet<STAGERS>();
  }
  await_copies();
  if (looks_ahead) hand_over();
}

__device__ __forceinline__ void copy_weights(const Arguments& a, Ring weights) {
#pragma unroll 1
  for (Index number = blockIdx.x; number < a.tiles; number += gridDim.x) {
    const Piece* packed = Tile(a, number).weights(a);
#pragma unroll 1
    for (Index k_tile = 0; k_tile < a.chunks * a.k_tiles; k_tile++, packed += K_TILE_PIECES, weights.advance()) {
      weights.await_empty();
      start_bulk_copy(shared_memory() + a.weights(weights.stage), packed, K_TILE_PIECES * 16, weights.full());
    }
  }
}

// An operand in shared memory: where it starts, and the bytes to its second slice and to its next eight rows.
__device__ inline Descriptor describe(int start, int slice_pitch, int line_pitch) {
  const Word address = shared_address(shared_memory()) + start;
  return (address & 0x3ffff) / 16 | Word(slice_pitch) / 16 << 16 | Descriptor(Word(line_pitch) / 16) << 32;
}

// The same operand, some units of 16 bytes further on.
__device__ inline Descriptor moved(Descriptor operand, Word units) {
  return operand >> 32 << 32 | (Word(operand) + units);
}

// Multiplies one part of a k-tile's pixels by COLUMNS columns of its weights, into the first sums of each stripe. Were
// they any others, the assembler would run one instruction at a time.
template <int COLUMNS>
__device__ __forceinline__ void multiply(Sums& sums, Descriptor pixels, Word stripe_pitch, const Word (&pairs)[PAIRS],
                                         Descriptor weights) {
  const auto pin_sums = [&] {
#pragma unroll
    for (int i = 0; i < Sums::STRIPES * COLUMNS / 2; i++) pin(sums.products[i / (COLUMNS / 2)][i % (COLUMNS / 2)]);
  };
  pin_sums();
  fence_registers();
#pragma unroll
  for (int stripe = 0; stripe < Sums::STRIPES; stripe++)
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++)
      start_product<FORMAT, COLUMNS>(sums.products[stripe], moved(pixels, stripe * stripe_pitch + pairs[pair]),
                                     moved(weights, 2 * pair * SLICE_PIECES));
  await_products();
  pin_sums();
}

__device__ __forceinline__ void multiply_tiles(const Arguments& a, Ring halos, Ring weights, int warpgroup) {
  const Index* tables = a.problem.tables;
  const int line_pitch = tables[a.offsets_table + 8];
  const Word stripe_pitch = line_pitch;  // sixteen lines, in units of 16 bytes
#pragma unroll 1
  for (Index number = blockIdx.x; number < a.tiles; number += gridDim.x) {
    Sums sums;
#pragma unroll 1
    for (Index chunk = 0; chunk < a.chunks; chunk++, halos.advance()) {
      const Descriptor pixels = describe(a.halo(halos.stage) + warpgroup * 8 * line_pitch, a.piece_pitch, line_pitch);
#pragma unroll 1
      for (Index k_tile = 0; k_tile < a.k_tiles; k_tile++, weights.advance()) {
        const Index* slices = tables + a.slices_table + k_tile * SLICES;
        Word pairs[PAIRS];
#pragma unroll
        for (int pair = 0; pair < PAIRS; pair++) pairs[pair] = Word(slices[2 * pair]) / 16;
        const Descriptor columns = describe(a.weights(weights.stage), SLICE_PIECES * 16, 8 * 16);
        halos.await_full();
        weights.await_full();
        if constexpr (SPLIT)
          multiply<TILE_OUTPUTS>(sums, moved(pixels, Word(a.low_part()) / 16), stripe_pitch, pairs,
                                 moved(columns, HIGH));
        multiply<SLICE_PIECES>(sums, pixels, stripe_pitch, pairs, columns);
        arrive(weights.empty());
        if (k_tile + 1 == a.k_tiles) arrive(halos.empty());
        sums.end_k_tile();
      }
    }
    sums.finish(a, Tile(a, number));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) wgmma(const __grid_constant__ Arguments a) {
  const Word barriers = shared_address(shared_memory());
  const Ring halos = {barriers, int(a.halo_stages)}, weights = {barriers + Ring::BYTES, int(a.weight_stages)};
  if (threadIdx.x == 0) {
    halos.set_up(STAGERS), weights.set_up(1);
    fence_shared();
  }
  __syncthreads();
  if (const int warpgroup = warpgroup_number(); warpgroup < MULTIPLIERS / 128) {
    take_registers<MULTIPLIER_REGISTERS>();
    multiply_tiles(a, halos, weights, warpgroup);
  } else {
    give_up_registers<STAGER_REGISTERS>();
    if (threadIdx.x < MULTIPLIERS + STAGERS) stage_halos(a, halos);
    else if (threadIdx.x == MULTIPLIERS + STAGERS) copy_weights(a, weights);
  }
}
