// Reading the padded input. Only this file knows x's layout and padding.
#pragma once
#include "problem.cuh"

constexpr Index ZERO = -1;

// A cell is its offset in x, or FILLED plus its marker, which is lower than any offset.
constexpr Index FILLED = lowest<Index> + 3;

__device__ inline Index position(const Axis& axis, Index output, Index tap) {
  return output * axis.stride + tap * axis.dilation - axis.before;
}

__device__ inline bool is_inside(const Axis& axis, Index position) {
  if constexpr (sizeof(Index) == 4) return Word(position) < Word(axis.inside);
  else return position >= 0 && position < axis.inside;
}

// The input index at a position, or a marker. A tile may hang over the table's end; no result uses what it gets there.
__device__ inline Index source(const Problem& p, const Axis& axis, Index position) {
  if (is_inside(axis, position)) return position;
  return p.borders[min(position + (position < 0 ? axis.before_entry : axis.after_entry), axis.last)];
}

// The cell at these source indices.
__device__ inline Index cell_at(const Problem& p, const Pixel& sources) {
  const Index marker = min(sources.d, min(sources.h, sources.w));
  return marker < 0 ? FILLED + marker : offset(p.x_strides, sources);
}

// The cell at these positions.
__device__ inline Index locate(const Problem& p, const Pixel& at) {
  return cell_at(p, {at.n, source(p, p.d, at.d), source(p, p.h, at.h), source(p, p.w, at.w)});
}

__device__ inline const X* fill_of(const Problem& p, Index marker, Index channel) {
  return p.fill + (~marker * p.groups * p.inputs + channel);
}

// The first `count` of V channels of a cell, where `count` is at least 1.
template <int V>
__device__ inline Pack<X, V> read_channels(const Problem& p, Index cell, Index channel, int count) {
  const bool filled = cell < FILLED;
  const X* first = filled ? fill_of(p, cell - FILLED, channel) : p.x + (cell + channel * p.x_strides.channel);
  return line<V>(filled ? 1 : p.x_strides.channel, count).read(first);
}

// COLUMNS adjacent cells that all lie inside their row, which may itself be padding. `at` holds source indices.
template <int COLUMNS, int CHANNELS>
__device__ inline Pack<X, COLUMNS * CHANNELS> read_inside(const Problem& p, const Pixel& at, Index channel, int count) {
  if (const Index marker = min(at.d, at.h); marker < 0)
    return Fragment<COLUMNS, CHANNELS>{0, 1, COLUMNS, count}.read(fill_of(p, marker, channel));
  const Fragment<COLUMNS, CHANNELS> fragment = {p.x_strides.w, p.x_strides.channel, COLUMNS, count};
  return fragment.read(p.x + (offset(p.x_strides, at) + channel * p.x_strides.channel));
}

// Channels of the cell at a position along a row. The rest of `at` holds source indices.
template <int V>
__device__ inline Pack<X, V> read_in_row(const Problem& p, const Pixel& at, Index channel, int count) {
  return read_channels<V>(p, cell_at(p, {at.n, at.d, at.h, source(p, p.w, at.w)}), channel, count);
}
