// Many channels to a group, as matrix products of TILE_PIXELS pixels by TILE_OUTPUTS outputs.
//
// A tile's pixels are a box of the batch. Its halo is staged once for each chunk of channels, as [part][piece][cell],
// and every tap reads from it: the operand of a pixel and a slice lies at the pixel's offset plus the slice's. Both
// come from tables, as do the positions of the halo's cells, so no size, rank, stride or dilation is compiled in.
#pragma once
#include "finish.cuh"
#include "packed.cuh"

struct Arguments {
  Problem problem;
  Divisor output_tiles, groups, column_tiles, row_tiles, depth_tiles;  // the digits of a tile's number
  Pixel box;
  Divisor cells;
  Index tiles, chunks, k_tiles;
  Index pixels_table, offsets_table, slices_table;           // in `Problem::tables`, after the cells
  Index halo_stages, weight_stages;                          // how many chunks and k-tiles shared memory holds
  Index halo_start, weights_start, cells_start, piece_pitch;  // bytes of shared memory

  __device__ int low_part() const { return PIECES * int(piece_pitch); }
  __device__ int halo(int stage) const { return int(halo_start) + stage * PARTS * low_part(); }
  __device__ int weights(int stage) const { return int(weights_start) + stage * K_TILE_PIECES * 16; }
};

__device__ inline Pixel table_pixel(const Index* table, int entry, const Pixel& origin) {
  const Pack<Index, 4> shift = pack_at<4>(table + 4 * entry);
  return {origin.n + shift[0], origin.d + shift[1], origin.h + shift[2], origin.w + shift[3]};
}

struct Tile {
  int output_tile, group;
  Pixel first;

  __device__ Tile(const Arguments& a, int number) {
    output_tile = take(number, a.output_tiles), group = take(number, a.groups);
    first.w = take(number, a.column_tiles) * a.box.w;
    first.h = take(number, a.row_tiles) * a.box.h;
    first.d = take(number, a.depth_tiles) * a.box.d;
    first.n = number * a.box.n;
  }

  __device__ const Piece* weights(const Arguments& a) const {
    const Index k_tiles_before = (group * a.output_tiles.value + output_tile) * a.chunks * a.k_tiles;
    return (const Piece*)a.problem.scratch + k_tiles_before * K_TILE_PIECES;
  }

  __device__ Pixel pixel(const Arguments& a, int row) const {
    return table_pixel(a.problem.tables + a.pixels_table, row, first);
  }

  // Those of `count` outputs that exist, from the tile's output `first_output` on.
  __device__ Target target(const Problem& p, const Pixel& at, int first_output, int count) const {
    const Index output = Index(output_tile) * TILE_OUTPUTS + first_output;
    const bool exists = at.n < p.batch && at.d < p.d.outputs && at.h < p.h.outputs && at.w < p.w.outputs;
    return {at, group * p.outputs + output, 1, exists ? at_most(count, p.outputs - output) : 0};
  }
};

// One of the TEAM threads that stage halos. The team meets between `find_cells` and `start`.
template <int TEAM>
struct Stager {
  static_assert(TEAM % PIECES == 0);
  const Arguments& a;
  const int member;

  __device__ Index* cells() const { return (Index*)(shared_memory() + a.cells_start); }

  // Whether pieces can go to shared memory as they are, past the registers.
  __device__ bool copies() const { return COPIES_X && is_aligned<PIECE>(a.problem.x); }

  template <class Load, class Store>
  __device__ __forceinline__ void for_own_entries(Load load, Store store) const {
    move_items<4>(a.cells.value, load, store, member / PIECES, TEAM / PIECES);
  }

  __device__ Piece* place(int stage, int piece, int entry) const {
    return (Piece*)(shared_memory() + (a.halo(stage) + piece * int(a.piece_pitch))) + entry;
  }

  __device__ __forceinline__ void find_cells(const Tile& tile) const {
    const Problem& p = a.problem;
    const Pixel& first = tile.first;
    const Pixel corner = {first.n, position(p.d, first.d, 0), position(p.h, first.h, 0), position(p.w, first.w, 0)};
    for (int entry = member; entry < int(a.cells.value); entry += TEAM) {
      const Pixel at = table_pixel(p.tables, entry, corner);
      cells()[entry] = at.n < p.batch ? locate(p, at) : FILLED + ZERO;
    }
  }

  __device__ __forceinline__ void start(const Tile& tile, Index chunk, int stage) const {
    const Problem& p = a.problem;
    const Index first_input = chunk * (PIECES * PIECE), first_channel = tile.group * p.inputs + first_input;
    const int inputs = at_most(PIECES * PIECE, p.inputs - first_input);
    if (copies()) {
      const int piece = member % PIECES;
      const bool exists = piece * PIECE < inputs;
      const Index channel = exists ? first_channel + piece * PIECE : 0;
      for_own_entries([&](int entry) { return cells()[entry]; }, [&](int entry, Index cell) {
        const X* from = cell < FILLED ? fill_of(p, cell - FILLED, channel) : p.x + (cell + channel);
        start_copy(place(stage, piece, entry), from, exists && cell != FILLED + ZERO);
      });
    } else {
      struct Held {
        Pack<X, PIECE> cells;
        Piece* to;
      };
      move_items<COPIES_X ? 1 : LOADS_IN_FLIGHT>(
          PIECES * int(a.cells.value),
          [&](int item) -> Held {
            int piece = Word(item) % PIECES, entry = Word(item) / PIECES;
            if constexpr (!X_ALONG_CHANNELS) entry = take(item, a.cells), piece = item;
            const int count = inputs - piece * PIECE;
            Piece* to = place(stage, piece, entry);
            if (count <= 0) return {{}, to};
            return {read_channels<PIECE>(p, cells()[entry], first_channel + piece * PIECE, count), to};
          },
          [&](int, const Held& held) { put_piece<1>(held.to, a.low_part(), convert_each<Stored>(held.cells)); }, member,
          TEAM);
    }
  }

  // Call it after `await_copies`. Each thread rounds or splits the pieces that it copied.
  __device__ __forceinline__ void complete(int stage) const {
    if (!TF32 || !copies()) return;
    const auto at = [&](int entry) { return place(stage, member % PIECES, entry); };
    for_own_entries([&](int entry) { return *at(entry); },
                    [&](int entry, const Piece& piece) { put_piece<1>(at(entry), a.low_part(), piece); });
  }
};
