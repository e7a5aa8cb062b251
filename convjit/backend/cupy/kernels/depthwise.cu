// One input and one output to a group, with the channels innermost: depthwise layers, pools and pad.
//
// Adjacent lanes take adjacent channels, so every access is coalesced without shared memory. A thread keeps the weights
// of WIDTH channels in registers, and walks down a strip RUN pixels wide. It reads each input row once, and adds it to
// all the output rows that are still open.
#include "finish.cuh"
#include "reduce.cuh"

constexpr int OPEN_ROWS = (FILTER_ROWS + ROW_STRIDE - 1) / ROW_STRIDE;
constexpr int NEW_ROWS = ROW_STRIDE < FILTER_ROWS ? ROW_STRIDE : FILTER_ROWS;
constexpr int WINDOW = (RUN - 1) * COLUMN_STRIDE + (FILTER_COLUMNS - 1) * COLUMN_DILATION + 1;

struct Arguments {
  Problem problem;
  Index items, strip_rows;
  Divisor packs, runs, strips, depths;  // the digits of a thread's number
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_ASKED) depthwise(const __grid_constant__ Arguments a) {
  const Problem& p = a.problem;
  Index n = Index(blockIdx.x) * THREADS + threadIdx.x;
  if (n >= a.items) return;
  const Index channel = take(n, a.packs) * WIDTH, w = take(n, a.runs) * RUN;
  const Index top = take(n, a.strips) * a.strip_rows, d = take(n, a.depths);
  const Index depth = source(p, p.d, position(p.d, d, 0)), left = position(p.w, w, 0);
  const int channels = at_most(WIDTH, p.groups - channel), rows = at_most(a.strip_rows, p.h.outputs - top);

  Pack<Sum, WIDTH> weights[FILTER_ROWS][FILTER_COLUMNS] = {};
  if constexpr (WEIGHTED) {
#pragma unroll
    for (int tap = 0; tap < FILTER_ROWS * FILTER_COLUMNS; tap++) {
      const int row = tap / FILTER_COLUMNS, column = tap % FILTER_COLUMNS;
      const Pack<W, WIDTH> raw =
          line<WIDTH>(p.weight_strides.group, channels).read(&weight_at(p, 0, row, column, channel, 0, 0));
      weights[row][column] = convert_each<Sum>(convert_each<Operand>(raw));
    }
  }

  // Away from the borders, and where memory is in order, a row is read with no more thought.
  const X* corner = p.x + (offset(p.x_strides, {n, depth, 0, left}) + channel * p.x_strides.channel);
  const bool in_order = WIDTH == 1 || (line<WIDTH>(p.x_strides.channel, channels).is_pack(corner) &&
                                       (p.x_strides.h | p.x_strides.w) % WIDTH == 0);
  const bool plain = in_order && depth >= 0 && left >= 0 && left + WINDOW <= p.w.inside;

  Pack<Sum, WIDTH> sums[OPEN_ROWS][RUN] = {};  // the newest row first
#pragma unroll 1
  for (int newest = 0; newest < rows + OPEN_ROWS - 1; newest++) {
    Pack<X, WIDTH> window[NEW_ROWS][WINDOW];
#pragma unroll
    for (int r = 0; r < NEW_ROWS; r++) {
      const Index row = source(p, p.h, position(p.h, top + newest, r));
      if (plain && row >= 0) {
#pragma unroll
        for (int i = 0; i < WINDOW; i++)
          window[r][i] = pack_at<WIDTH>(corner + (row * p.x_strides.h + i * p.x_strides.w));
      } else {
#pragma unroll
        for (int i = 0; i < WINDOW; i++)
          window[r][i] = read_in_row<WIDTH>(p, {n, depth, row, left + i}, channel, channels);
      }
    }
#pragma unroll
    for (int age = OPEN_ROWS - 1; age >= 0; age--)
#pragma unroll
      for (int i = 0; i < RUN * WIDTH; i++) {
        Sum sum = age ? sums[age - 1][i / WIDTH][i % WIDTH] : empty_sum();
#pragma unroll
        for (int r = 0; r < NEW_ROWS && age * ROW_STRIDE + r < FILTER_ROWS; r++)
#pragma unroll
          for (int tap = 0; tap < FILTER_COLUMNS; tap++) {
            const X cell = window[r][i / WIDTH * COLUMN_STRIDE + tap * COLUMN_DILATION][i % WIDTH];
            add_term(sum, convert<Sum>(cell), weights[age * ROW_STRIDE + r][tap][i % WIDTH]);
          }
        sums[age][i / WIDTH][i % WIDTH] = sum;
      }
    if (newest < OPEN_ROWS - 1) continue;
    const auto target = [&](int i) -> Target {
      return {{n, d, top + newest - (OPEN_ROWS - 1), w + i}, channel, 1, w + i < p.w.outputs ? channels : 0};
    };
    Pack<Residual, WIDTH> residuals[RUN];
#pragma unroll
    for (int i = 0; i < RUN; i++) residuals[i] = read_residual<1, WIDTH>(p, target(i));
#pragma unroll
    for (int i = 0; i < RUN; i++)
      if (target(i).channels > 0) finish<1, WIDTH>(p, target(i), sums[OPEN_ROWS - 1][i], residuals[i]);
  }
}
