// Many channels to a group: a matrix product of TILE_PIXELS pixels by TILE_OUTPUTS outputs.
//
// The pixels are a box of the batch. Its halo is staged once for each chunk of channels, as [piece][cell], and every
// tap reads from it: the operand of a pixel and a slice lies at the pixel's offset plus the slice's. Both come from
// tables, as do the positions of the halo's cells, so that no size, rank, stride or dilation is compiled in. While one
// step is multiplied, the next is copied. The engine that multiplies is plain arithmetic or the tensor cores.
#include "finish.cuh"
#include "packed.cuh"
#include "reduce.cuh"

constexpr int RESULT_PITCH = TILE_OUTPUTS + 4;

// Shared memory starts with a piece of zeros, which slices past the last tap read; their offset is negative.
struct Step {
  const Index* slice_offsets;
  int halo, weights;  // where they are in shared memory
};

#if TENSOR_CORES
#include "engine_tensor.cuh"
#else
#include "engine_fma.cuh"
#endif

struct Arguments {
  Problem problem;
  Divisor output_tiles, groups, column_tiles, row_tiles, depth_tiles;  // the digits of a block's number
  Pixel box;
  Divisor cells;
  Index chunks, steps;
  Index pixels_table, offsets_table, slices_table;           // in `Problem::tables`, after the cells
  Index cells_start, weights_start, halo_start, piece_step;  // bytes of shared memory
};

__device__ inline Pixel table_pixel(const Index* table, int entry, const Pixel& origin) {
  const Pack<Index, 4> step = pack_at<4>(table + 4 * entry);
  return {origin.n + step[0], origin.d + step[1], origin.h + step[2], origin.w + step[3]};
}

__device__ __forceinline__ void stage_halo(const Arguments& a, Index group, Index chunk, char* halo) {
  const Problem& p = a.problem;
  const Index* cells = (const Index*)(shared_memory() + a.cells_start);
  const Index first_input = chunk * (PIECES * PIECE);
  const int items = PIECES * int(a.cells.value), inputs = at_most(PIECES * PIECE, p.inputs - first_input);
  const Index first_channel = group * p.inputs + first_input;
  if constexpr (COPIES_X) {
    const int piece = threadIdx.x % PIECES, count = inputs - piece * PIECE;
    const Index channel = first_channel + piece * PIECE;
#pragma unroll 2
    for (int entry = threadIdx.x / PIECES; entry < int(a.cells.value); entry += THREADS / PIECES) {
      const Index cell = cells[entry];
      Piece* place = (Piece*)(halo + piece * int(a.piece_step)) + entry;
      if (count <= 0 || cell == FILLED + ZERO) *place = {};
      else if (cell >= FILLED && is_aligned<PIECE>(p.x + (cell + channel))) start_copy(place, p.x + (cell + channel));
      else *place = convert_each<Stored>(read_channels<PIECE>(p, cell, channel, PIECE));
    }
  } else {
    struct Held {
      Pack<X, PIECE> cells;
      int place;
    };
    move_items<LOADS_IN_FLIGHT>(
        items,
        [&](int item) -> Held {
          int piece = Word(item) % PIECES, entry = Word(item) / PIECES;
          if constexpr (!X_ALONG_CHANNELS) entry = take(item, a.cells), piece = item;
          const int place = piece * int(a.piece_step) + entry * 16, count = inputs - piece * PIECE;
          if (count <= 0) return {{}, place};
          return {read_channels<PIECE>(p, cells[entry], first_channel + piece * PIECE, count), place};
        },
        [&](int, const Held& held) { *(Piece*)(halo + held.place) = convert_each<Stored>(held.cells); });
  }
}

__device__ inline void stage_weights(const Piece* packed, char* weights) {
#pragma unroll
  for (int first = 0; first < STEP_PIECES; first += THREADS)
    if (first + THREADS <= STEP_PIECES || first + threadIdx.x < STEP_PIECES)
      start_copy((Piece*)weights + threadIdx.x + first, packed + threadIdx.x + first);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_ASKED) dense(const __grid_constant__ Arguments a) {
  const Problem& p = a.problem;
  char* const shared = shared_memory();
  int rest = blockIdx.x;
  const int output_tile = take(rest, a.output_tiles), group = take(rest, a.groups);
  Pixel first;
  first.w = take(rest, a.column_tiles) * a.box.w;
  first.h = take(rest, a.row_tiles) * a.box.h;
  first.d = take(rest, a.depth_tiles) * a.box.d;
  first.n = rest * a.box.n;

  const Piece* packed =
      (const Piece*)p.scratch + (group * a.output_tiles.value + output_tile) * a.chunks * a.steps * STEP_PIECES;
  stage_weights(packed, shared + a.weights_start);
  if (threadIdx.x == 0) *(Piece*)shared = {};
  const Pixel corner = {first.n, position(p.d, first.d, 0), position(p.h, first.h, 0), position(p.w, first.w, 0)};
  for (int entry = threadIdx.x; entry < int(a.cells.value); entry += THREADS) {
    const Pixel at = table_pixel(p.tables, entry, corner);
    ((Index*)(shared + a.cells_start))[entry] = at.n < p.batch ? locate(p, at) : FILLED + ZERO;
  }
  Engine::Carried carried;
  Engine engine(p.tables + a.offsets_table, carried);
  __syncthreads();

  const auto halo_of = [&](Index chunk) { return int(a.halo_start) + int(chunk % 2) * PIECES * int(a.piece_step); };
  stage_halo(a, group, 0, shared + halo_of(0));
  int buffer = 0;
#pragma unroll 1
  for (Index chunk = 0; chunk < a.chunks; chunk++) {
#pragma unroll 1
    for (Index step = 0; step < a.steps; step++, buffer ^= 1) {
      await_copies();
      if constexpr (WARPGROUPS) fence_shared();
      __syncthreads();
      const bool more_steps = step + 1 < a.steps, more_chunks = chunk + 1 < a.chunks;
      packed += STEP_PIECES;
      if (more_steps || more_chunks) stage_weights(packed, shared + a.weights_start + (buffer ^ 1) * STEP_PIECES * 16);
      if (step == 0 && more_chunks) stage_halo(a, group, chunk + 1, shared + halo_of(chunk + 1));
      engine.add({p.tables + a.slices_table + step * SLICES, halo_of(chunk),
                  int(a.weights_start) + buffer * STEP_PIECES * 16});
    }
  }
  __syncthreads();
  engine.put((Sum*)shared);
  __syncthreads();

  const Index first_output = Index(output_tile) * TILE_OUTPUTS;
  const auto row_of = [](Word item) { return Y_ALONG_CHANNELS ? item / (TILE_OUTPUTS / Y_WIDTH) : item % TILE_PIXELS; };
  const auto column_of = [](Word item) {
    return int(Y_ALONG_CHANNELS ? item % (TILE_OUTPUTS / Y_WIDTH) : item / TILE_PIXELS) * Y_WIDTH;
  };
  finish_tile<1, Y_WIDTH>(
      p, TILE_PIXELS * TILE_OUTPUTS / Y_WIDTH,
      [&](int item) -> Target {
        const Pixel at = table_pixel(p.tables + a.pixels_table, row_of(item), first);
        const Index output = first_output + column_of(item);
        const bool exists = at.n < p.batch && at.d < p.d.outputs && at.h < p.h.outputs && at.w < p.w.outputs;
        return {at, group * p.outputs + output, 1, exists ? at_most(Y_WIDTH, p.outputs - output) : 0};
      },
      [&](int item, const Target& target) {
        Sum* sums = (Sum*)shared + (row_of(item) * RESULT_PITCH + column_of(item));
        if constexpr (SPLIT) {
          Sum zero_if_finite = 0;
          for (const Sum sum : pack_at<Y_WIDTH>(sums).cells) zero_if_finite += sum * 0;
#pragma unroll 1
          for (int i = 0; zero_if_finite != 0 && i < target.channels; i++)
            if (sums[i] * 0 != 0) sums[i] = window_sum(p, target.at, group, first_output + column_of(item) + i);
        }
        return pack_at<Y_WIDTH>(sums);
      });
}
