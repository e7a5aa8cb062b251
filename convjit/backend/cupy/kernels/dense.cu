// One tile to a block, whose threads all stage and all multiply. While one k-tile is multiplied, the next is copied.
// The engine that multiplies is plain arithmetic, or the tensor cores through mma.
#include "tile.cuh"

// Shared memory starts with a piece of zeros, which slices past the last tap read; their offset is negative.
struct KTile {
  const Index* slice_offsets;
  int halo, low_part, weights;  // where they are in shared memory
};

#if TENSOR_CORES
#include "engine_mma.cuh"
#else
#include "engine_fma.cuh"
#endif

__device__ inline void stage_weights(const Piece* packed, char* weights) {
#pragma unroll
  for (int first = 0; first < K_TILE_PIECES; first += THREADS)
    if (first + THREADS <= K_TILE_PIECES || first + threadIdx.x < K_TILE_PIECES)
      start_copy((Piece*)weights + threadIdx.x + first, packed + threadIdx.x + first);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_ASKED) dense(const __grid_constant__ Arguments a) {
  const Problem& p = a.problem;
  char* const shared = shared_memory();
  const Tile tile(a, blockIdx.x);
  const Stager<THREADS> stager = {a, int(threadIdx.x)};
  const Piece* packed = tile.weights(a);
  stage_weights(packed, shared + a.weights(0));
  if (threadIdx.x == 0) *(Piece*)shared = {};
  stager.find_cells(tile);
  Engine::Carried carried;
  Engine engine(p.tables + a.offsets_table, carried);
  __syncthreads();

  stager.start(tile, 0, 0);
  int buffer = 0;
#pragma unroll 1
  for (Index chunk = 0; chunk < a.chunks; chunk++) {
    const int stage = chunk % 2;
#pragma unroll 1
    for (Index k_tile = 0; k_tile < a.k_tiles; k_tile++, buffer ^= 1) {
      await_copies();
      if (k_tile == 0) stager.complete(stage);
      __syncthreads();
      const bool more_k_tiles = k_tile + 1 < a.k_tiles, more_chunks = chunk + 1 < a.chunks;
      packed += K_TILE_PIECES;
      if (more_k_tiles || more_chunks) stage_weights(packed, shared + a.weights(buffer ^ 1));
      if (k_tile == 0 && more_chunks) stager.start(tile, chunk + 1, stage ^ 1);
      engine.add({p.tables + a.slices_table + k_tile * SLICES, a.halo(stage), a.low_part(), a.weights(buffer)});
    }
  }
  engine.finish(a, tile);
}
