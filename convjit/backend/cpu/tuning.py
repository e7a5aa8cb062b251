"""Every block size and cost constant of the CPU back end.

Costs are in cycles of one core. Unless a comment says otherwise, a number is the best of several that were raced on
two Zen 5 cores, over the shapes in bench/shapes.
"""

from convjit.backend.cpu.runtime.machine import L1_BYTES, L2_BYTES, L3_BYTES, LINE, REGISTERS, VECTOR_BYTES

# The shares of a core's caches that a job's own data may fill.
L1_ROOM = L1_BYTES * 2 // 3
L2_ROOM = L2_BYTES // 2

# Threads
CYCLES_PER_THREAD = 14_000  # less work than this does not repay waking a thread
CYCLES_PER_NEW_THREAD = 250_000  # or starting one, where Numba's cannot be used
CYCLES_TO_STEAL = 60_000  # less of another thread's work does not repay moving its data
MOST_CYCLES_PER_JOB = 40_000_000  # Ctrl-C is seen between jobs, so this leaves room for an estimate that is far off
LAUNCH_NANOSECONDS = 100_000_000  # between looks for Ctrl-C
PAUSE_NANOSECONDS = 20_000_000  # a job pauses only this long after a look is due, so that short ones never do
DELAY_NANOSECONDS = 500_000  # a thread that waits this long for a core is sharing it; waking takes a tenth of that
MOST_BACKOFF = 128  # after a delay, calls use fewer threads for up to this many times as long
BACKOFF_GROWTH = 6  # from 1, with each delay in a row: a lone one is mostly noise
FIRST_BACKOFF_NANOSECONDS = 2_000_000  # at most, since a virtual machine can stall once for far longer
LONGEST_BACKOFF_NANOSECONDS = 500_000_000
CALM_NANOSECONDS = 20_000_000  # of work without a delay, after which the last one is forgotten

# Memory
KEPT_WORKSPACE_BYTES = 128 << 20  # a larger workspace is freed after its call
STACK_WORKSPACE_BYTES = 16 << 10  # a smaller one lies on the stack
SCRATCH_GAP_BYTES = 8 << 10, 256 << 10  # between two threads' scratch: the least and the most
SCRATCH_GAP_GROWTH = 4  # within those, it is this many times their size
HUGE_PAGE_BYTES = 4 << 20  # a larger one asks for huge pages, as NumPy's arrays do
DISTANT_BYTES = 20 << 20  # of an input and its result; more than this come from beyond the last-level cache
PRIVATE_PACKING_BYTES = 8 << 20  # for all threads together, if each packs the weights for itself
FREE_PACKING_BYTES = 8192  # packing this many again costs less than one wait for another thread

# Jobs
JOBS_THAT_BALANCE = 64  # for each thread; with this many, uneven shares do not matter
BOXES_THAT_BALANCE = 8  # likewise
STACKS_WORTH_SPLITTING = 4  # for each thread; beyond this, smaller jobs cost no reuse of weights
SPARSE_STRIDE = 4  # beyond this, neighbouring outputs share too few cells for a sliding tile
BAND_BYTES = 4096  # of a pixel's channels
NARROW_CACHED_BYTES = 2 * L2_BYTES  # of an input and its result; larger ones are prefetched, if their pixels are narrow
SHARED_PLANE_BYTES = 4096  # threads that each wrote less of a plane would keep fetching each other's cache lines
OUTPUTS_PER_RESTAGED_INPUT = 2  # at least, for each thread
MOST_HALO_ROOMS = 8  # a halo may outgrow its room this many times before its box is cut

# Moves
MOST_WAYS = 8  # the longest distance, in elements, that shuffles follow faster than a transposition does
MOST_MASKED_WAYS = 5  # likewise for part of a vector, against single cells
MOST_SPREAD = 4 if REGISTERS > 16 else 2  # elements between those that masked stores write faster than single ones

# Finish
MEAN_VECTOR_CYCLES = 3  # these three are to divide sums whose counts differ
MEAN_PIXEL_CYCLES = 12
NARROW_MEAN_CYCLES = 40  # for a pixel of less than a vector

# Packing
PACKED_ROWS_PER_JOB = 576
MOST_DEINTERLEAVED_WEIGHTS = 4  # rows; more fill enough of a square
CELLS_PER_SQUARE_ROW = 3  # fewer are moved one at a time faster than a square is transposed
EMPTY_SQUARE = 4  # a square to transpose is mostly empty if it has room for over this many times its rows
LEAST_PACKED_INPUTS = 16  # in one job
CACHED_WEIGHT_BYTES = 8 << 20  # beyond this, weights that are packed for one call make a trip to memory and back

# The product microkernel
PANEL_BYTES = 64 << 10
PREFETCHING_VECTORS = 3  # a narrower tile has no loads to spare
TILES_AHEAD = 4  # whose inputs and targets are prefetched, in large arrays
PRODUCT_VECTORS = (4, 3, 2, 5, 6, 1)  # in order of preference
PRODUCT_ROWS = range(4, 9)
MOST_NARROW_ROWS = 10  # of a tile one vector wide; each needs a general register for its address
MOST_NARROW_DOT_ROWS = 12  # a dot product takes longer to give its sum
TAILS_PER_TILE = 3  # a tile for the last pixels has this many times fewer rows
MULTIPLY_ADDS_PER_CYCLE = 2
LOAD_SLOWDOWN = 0.2  # times the square of the loads for each multiply-add

# The direct kernel
LARGEST_UNCUT_WINDOW = 5400  # cells; beyond this, a dilated window is cheaper on its sub-grids
PRODUCTS_PER_LISTED_CELL = 128  # with fewer, likewise
WIDEST_UNCUT_ROW = 2100  # cells; likewise, for the window along a row of planar channels
MOST_REGION_TAPS = 7  # along an axis; with more, outputs are not sorted by the taps that they can skip
UNSKIPPED_TILES = 1.5  # what a job loses to tiles that span regions, and to looking for infinite weights
SHORT_RUN = 16  # with fewer channels than this, a window's row is copied together, to be read as one run
DIRECT_TILES_PER_JOB = 64
LEAST_DIRECT_TILES_PER_JOB = 8
PANEL_PIXEL_GAIN = 4  # a panel reads only some of a pixel's channels at a time, so this many times more pixels fit
PACKING_PIXELS = 16  # packing weights takes as long as using them on this many
LITTLE_PACKING = 8  # with this many times more, packing does not bear on the choice of a tile
LEAST_HALVED_WEIGHTS = 32 << 10  # nor does it with fewer weights than this
BOXES_PER_JOB = 4  # of an input that is read in place
COPIED_BOX_PIXELS = 384
COPIED_BOX_WIDTH = 64

# The Winograd kernels
LEAST_WINOGRAD_INPUTS = 16  # of a group; fewer do not repay the transforms
MOST_PATCH_BYTES = 256 << 10
WINOGRAD_INPUT_CHUNK = 32  # input channels that one packing job transforms
WINOGRAD_TILES_PER_JOB = 24
RESIDENT_TILES_PER_JOB = 3  # at least, if the weights stay in the cache
STREAMED_TILES_PER_BATCH = 8  # at least, if they do not
WEIGHTS_PER_BATCH = 2  # but the patches of a batch need not exceed the weights' bytes over this
TRANSFORMING_PIXELS = 64  # transforming weights takes as long as using them on this many
PATCHES_THAT_HIDE_WEIGHTS = 32  # fewer are multiplied faster than distant weights arrive
MOST_TILES_PER_BATCH = 12
KEPT_WINOGRAD_DISCOUNT = 0.93  # on its cost, for weights that outlive the call

# The depthwise kernel
MOST_GROUP_INPUTS = 8
LONGEST_DEPTHWISE_POOL = 3
NARROWEST_VECTOR = 4  # lanes
FEW_TAPS = 9  # these wait for memory, so a tile that fits the row better would not repay its compilation
MANY_TAPS = 100  # for each cell; these repay a compact copy, whose vectors are aligned and spread over all cache sets
SHORT_POSITIONS = (7, 4) if REGISTERS > 16 else (4,)  # of the short tile; the long one has twice as many
MOST_DEPTHWISE_TAPS = REGISTERS - 2 * SHORT_POSITIONS[0] - 1  # of a term
MOST_DEPTHWISE_ROWS = 64
LEAST_TILES_ACROSS = 8
DEPTHWISE_BYTES_AHEAD = 2048  # at which a large input is prefetched

# The planar kernel
WINDOWS_PER_BOX = 4  # along an axis, so that a halo adds about a quarter
MOST_SWEEP_TAPS = 16
LONGEST_COMPILED_STRIDE = 8
MOST_SWEEP_ROWS = 4  # more would be more streams than memory serves well
MOST_SWEEP_OUTPUTS = 8
SWEEP_VECTORS = (4, 2)
ROW_POSITIONS = range(2, 15)  # of a tile that lies along a signal
SUMS_TO_HIDE_LATENCY = 8
TERM_INSTRUCTIONS = 6  # to find a term's addresses
INSTRUCTIONS_PER_SLOT = 4  # loads and bookkeeping that take the time of one multiply-add
LONGEST_GAP = 1024  # taps further apart along x get a segment each, so that a copied row stays short
LONGEST_NARROW_ROW = 8192  # taps; a longer one is left to other kernels, unless its outputs fill a vector
SIGNAL_BOXES_PER_ROOM = 8  # a signal has no halo of rows to repay a large box
SMALL_PLANE_BYTES = L2_ROOM // 8  # planes are staged together up to this size

# The separable kernel
FOLD_VECTORS = 4
FOLD_CHAIN = 32  # products that are added up plainly; three axes' chains must stay within the bound together
LONGEST_MEAN_CHAIN = 2048  # of additions; a longer float64 mean is taken in blocks, to keep the bound on constants
SCAN_BLOCK = 256  # cells, in such a scan; a power of two
LEVEL_TAPS = 4
PILE_ROWS = 8  # or vectors of one row; a power of two
LONGEST_SLIDING_POOL = 7  # rows; beyond this a scan is cheaper
LONGEST_UNPILED_POOL = 256  # rows; more additions in one chain would cost a mean its accuracy
LONGEST_FUSED_FILTER = 400  # taps; a longer factor gets a pass of its own, which the FFT may take
MOST_SHIFTED_TAPS = 16
WIDEST_SHIFT = 4 if VECTOR_BYTES == LINE else 0  # elements; narrower vectors straddle lines too seldom to repay it
MOST_SHUFFLED_VECTORS = 12  # stride times channels; beyond this, a strided row is taken a pixel at a time
LARGEST_SQUARE = 5 if VECTOR_BYTES == LINE else 0  # it shifts too, and needs 32 registers
LONGEST_SQUARE_ROW = 1 << 16  # elements
MOST_TOTALLED_VECTORS = 8  # of sums, from one tap to the next
MOST_GROUPED_CHANNELS = 4  # so few fill as many vectors with whole pixels
SHORTEST_WIDE_TOTAL = 64  # taps; more channels than that are each a routine, which short windows would not repay
MOST_TOTALLED_DILATION = 8
TOTALS_PREFETCH_BYTES = 4096
WIDE_PIXEL_BYTES = 256  # channels of this many bytes make a row by themselves
STRIP_BYTES = 8 << 10  # of a row, unless its window needs more
WINDOWS_PER_STRIP = 4
LEAST_STRIP_BYTES = 16 * VECTOR_BYTES  # of outputs; fewer would all be left to narrow tiles
ROW_GROUP_BYTES = 8 << 10  # of the rows that go through all their folds together
MOST_SLIDING_ROWS = 32  # of a box; its cells then come from the first-level cache for all but its first outputs
WINDOWS_PER_DEEP_BOX = 2
FOLD_BOX_BYTES = 64 << 10  # short rows come in boxes this large, which share the work of finding them
MOST_FOLD_BOX_BYTES = 4 << 20  # beyond this, a temporary between the axes is cheaper
TOTALS_BOX_CYCLES = 3000  # of arithmetic; reading takes several times as long
FOLD_JOB_CYCLES = 100_000
LEAST_SPLIT_CYCLES = 2 * CYCLES_PER_THREAD  # less work than this does not repay a second pass
SHARES_OF_ONE_WINDOW = 8  # a long window that is alone on its axis is cut up, unless there are this many boxes
WINDOW_SHARES = 32  # that it is then cut into, at least
MOST_SHARE_TAPS = 1 << 15  # so that 16-bit numbers add up in 32 bits
SHORT_ROW_BYTES = 4 * VECTOR_BYTES  # of sums; such rows may repay temporaries that make them longer
FEWEST_INTERLEAVED_IMAGES = 4
MOST_REARRANGED_BYTES = 32 << 20  # of those temporaries
MOST_REARRANGED_SHARE = 0.8  # of the cost without them
HANDED_BYTE_CYCLES = 0.25  # if threads fetch them from each other
SHIFTED_TAP_CYCLES = 0.5  # these six are for a vector, against 1 for a tap that is loaded
SLIDING_TAP_CYCLES = 0.6
PART_TAP_CYCLES = 0.5
TOTAL_VECTOR_CYCLES = 0.5
SCAN_CYCLES = 3  # besides reading each cell twice
ROW_SCAN_CYCLES = 4
STAGED_VECTOR_CYCLES = 8
TOTAL_CYCLES = 10  # to bring a vector down to one number
FOLD_LINE_CYCLES = 4  # to start a line
NARROW_ROW_CYCLES = 12  # or one of less than a vector, whose loads wait for the stores before them
FOLD_PLANE_CYCLES = 150
DEEP_ROW_CYCLES = 60, 160  # to start the fold along z on a row of a box, without fill values and with them
WAITING_TAP_CYCLES = 4
OVERLAPPED_TAPS = 16
FOLD_WEIGHT_CYCLES = 2  # to pack one, and to hold the cells under it
FOLDED_BYTES_PER_CYCLE = 36  # fitted to the times of random pools and filters
SQUARE_SHARE = 0.8  # of the time of a fold for each axis

# The inner-product kernel
INNER_PIXELS = (1, 2, 4, 5, 6, 8)  # of a tile; each needs a general register for its address
MOST_INNER_OUTPUTS = 8  # likewise
MOST_INNER_GROUP_OUTPUTS = 40  # more fill a direct tile well enough
STREAMED_LOAD_CYCLES = 2  # at least, from the second-level cache
LEAST_STREAMED_SUM = L1_BYTES // 6  # bytes of one output's weights; a tile's then come from there
INNER_BYTES_AHEAD = 6 << 10  # at which a large input is prefetched
MOST_UNPACKED_PIXELS = 64
MOST_UNFOLDED_TAPS = 27  # each is a pass
INNER_PACKED_OUTPUTS = 32  # in one job
LEAST_UNFOLDED_BYTES = 64 << 10  # of weights
UNFOLDED_CELL_CYCLES = 1
UNFOLDED_BYTE_CYCLES = 0.8  # beyond the first-level cache, since each tap's pass writes to every line again

# The shallow kernel
MOST_SHALLOW_TERMS = 12  # a longer chain of multiply-adds does not overlap with the next pixels'
MOST_SHALLOW_BUNDLES = REGISTERS // 2
LONGEST_DOT_CHAIN = 6
MOST_SHALLOW_VECTORS = 8
LEAST_SHALLOW_COLUMNS = 32
SHALLOW_JOB_PIXELS = 64, 4096  # the least and the most

# The matvec kernel
MOST_MATVEC_PIXELS = 8  # with more, packing always repays itself
MATVEC_VECTORS = 8
MATVEC_CYCLES = 2.8  # for a vector of weights that is read again
MATVEC_BYTE_CYCLES = 1 / 16  # to read a weight for the first time
MATVEC_END_CYCLES = 4  # to carry a vector of sums, or to store it
MATVEC_ROWS_AHEAD = 8

# The lengthwise kernel
FEWEST_LENGTHWISE_TAPS = 8  # along a row, times the channels that share the lanes
MOST_LENGTHWISE_CHANNELS = 8  # that share the lanes
LENGTHWISE_TILES = 4, 2, 1  # outputs that share each load of the weights
LENGTHWISE_STRIP_OUTPUTS = 256
LENGTHWISE_SEGMENT_VECTORS = 96  # with the lanes, they must stay within float32's longest chain
LONGEST_LENGTHWISE_CHAIN = 960  # of segments, and of shares; together they must stay within float64's
LENGTHWISE_SHARE_TAPS = 8192
MOST_LENGTHWISE_PARTIALS = 64 << 10
LENGTHWISE_JOB_CYCLES = 20_000
LENGTHWISE_VECTOR_CYCLES = 1.15
LENGTHWISE_WEIGHT_CYCLES = 4  # for a vector, once for each strip
LENGTHWISE_SUM_CYCLES = 4
LENGTHWISE_SEGMENT_CYCLES = 60
LENGTHWISE_GATHERED_CELL_CYCLES = 2
LINED_UP_CELL_CYCLES = 0.3

# The FFT kernel
FEWEST_FFT_TAPS = 64  # with fewer it never wins, so no tile is looked for
FFT_LENGTH_CHOICES = 45
FFT_STRIP_CHOICES = 32  # for each axis
FFT_STRIPS_PER_WINDOW = 4  # a narrower strip would be nearly all halo
FFT_CYCLES_PER_CELL = {12: 2.8, 15: 3.1, 17: 3.8, 18: 4.1, 19: 4.6, 21: 6.5, 22: 10, 23: 12}  # by log2 of the length
DOUBLED_FFT_CYCLES_PER_CELL = {12: 11, 15: 13, 17: 15, 18: 15.8, 19: 19, 20: 22, 21: 24, 23: 28}
ODD_RADIX_SHARE = 0.04  # that each level of three or five adds
FFT_MOVE_CYCLES = 0.5
FFT_SCATTERED_MOVE_CYCLES = 1.5  # where a row's cells are not adjacent
FFT_ROW_CYCLES = 30
FFT_TILE_CYCLES = 1300
FFT_DOUBTS_PER_ULP = 11  # their share of outputs that are normal with variance one, for an error of that much
FFT_WORDS = {0: (1,), 24: (1, 2), 53: (2,)}  # of a first estimate's numbers, by the bits that it is rounded to
FFT_SCANNED_CELLS = 512  # between looks at whether their quantum is of any use
KERNEL_CORRELATIONS = 0.7  # these two price a step in correlations: preparing a kernel,
LOUD_CORRELATIONS = 3  # and finding the outputs that weigh no loud cell
CEILING_BITS = 12  # each ceiling lies this far under the norm of the cells that were quiet before
FINE_CEILING_BITS = 40  # the same, for float32 in doubled numbers
CAREFUL_VECTOR_CYCLES = 4
QUICK_SUMS_PER_CAREFUL = 3
QUICK_SUMS_TOGETHER = 4  # they share each load of the taps
QUICK_RUN_VECTORS = 6  # of exact products, that a lone output adds up without their errors
NEGLIGIBLE_BITS = {"float32": 48, "float64": 80}  # terms this far under a bound on the whole sum are left out
PAUSED_VECTOR_SUMS = 15  # after one that settles little
SPENT_WEIGHT = 4  # transforms without loud cells may waste one part in this many of the time for direct sums
SUM_RUN_VECTORS = 64  # that are added up apart
PRIVATE_SPECTRA_BYTES = 128 << 10  # that each thread may prepare for itself
MOST_SPECTRA_BYTES = 64 << 20
FFT_BAND_CHANNELS = 16
IDLE_SHARE = 0.9
SERIAL_KERNEL_SHARE = 0.7  # of its preparation, that is serial or goes to fetching the other thread's half
WHOLE_FFT_CORRELATIONS = 2.1  # for both operands, with all moves
WHOLE_FFT_CYCLES = 300_000  # for its steps to wait for each other, and to fetch each other's data
FFT_STRETCH_BYTES = 16 << 10  # of each part, in one job of the top level
FFT_ROWS_AHEAD = 2  # of the result, and of a careful sum, that are prefetched
FFT_LEAVES_AHEAD = 2  # whose part of the kernel's spectrum is prefetched
FFT_CLEARED_BYTES = 256 << 10
FFT_PIECE_OUTPUTS = 16 << 10

# The stencil kernel
STENCIL_ROWS = 4
STENCIL_SUMS = 16 if REGISTERS > 16 else 8
MOST_STENCIL_TAPS = 64  # they are added in one chain, so more would lose accuracy
MOST_STENCIL_SPAN = 4096  # rows and columns to list for one output
STENCIL_BOX_CELLS = 8192  # along a row
STENCIL_BOX_ROWS = 1024
SCREENING_TAPS = 4  # dropping this many zero taps repays looking through x for NaN
STENCIL_CACHED_BYTES = 2 * L2_BYTES  # a larger volume is read as more streams than the processor prefetches

# The scatter kernel
MOST_PHASES = 64  # a transpose with more is always scattered, so that its plan does not grow with the stride
PASS_CYCLES = 600, 2500  # to start each further one of the passes that it would take instead: small ones, and others
ONE_PASS_SLOWDOWN = 1.13  # these six are fitted to races of one pass against those passes, on random transposes
GAP_BYTE_CYCLES = 0.08  # between the cells that such a pass writes
REREAD_BYTE_CYCLES = 0.02  # of dy, which each such pass reads
FILLED_BYTE_CYCLES = 0.065  # of a result that they do not cover
SPACED_WEIGHT_CYCLES = 4.3  # to pack one, where such a pass has no two side by side
DISTANT_PHASE_SLOWDOWN = 2  # of the last four, for arrays that outgrow the caches
SPILLED_MATRIX_CYCLES = 0.4  # for a byte of weights, if the matrix that they are packed through outgrows the cache
LATE_PACKING_CYCLES = 0.12  # for a byte
PACKED_MATRIX_BYTES = 16 << 10  # in one job, if its inputs are short
LEAST_SLAB_COLUMNS = 256
LEAST_PIXEL_LANE_COLUMNS = 12  # of a slab, where threads share out the channels rather than the pixels
SLAB_VECTORS = 4
SCATTER_JOB_PIXELS = 4096  # of dy, at most
MOST_PIXEL_LANE_WEIGHTS = 1 << 18  # one job packs them all
SCATTER_TILES_PER_BATCH = 12
PIXEL_BLOCK_TERMS = 256  # inputs times tiles, in a block; a smaller block more often misses a box
SCATTER_WINDOWS_ACROSS = 8
SCATTER_SUM_CYCLES = 2.7  # these five are for a vector: to store products,
CLEARED_VECTOR_CYCLES = 1.3  # to clear sums,
SCATTER_VECTOR_CYCLES = 1.4  # to add to them,
PARTIAL_VECTOR_CYCLES = 4  # to do so in only some lanes,
STALL_CYCLES = 7  # and in addition, if the load overlaps a store just made
SCATTER_RUN_CYCLES = 0.6  # for a pixel, unless the run is exactly one vector
SCATTER_ROW_CYCLES = 6  # to start a run on a row of pixels
LISTED_PIXEL_ROW_CYCLES = 25
SCATTER_SEARCH_CYCLES = 17  # for a row of pixels and a block, which may miss the box
SCATTERED_PLANE_BYTES = L3_BYTES // 2  # a batch takes a little of each plane of dy, which is slow in a larger one:
SCATTERED_PLANE_CYCLES = 0.3  # for a byte
BANDED_CELL_CYCLES = 7  # to write a cell, if other bands write the rest of its channels

# The depthwise-transpose kernel
LONGEST_LISTED_STRIDE = 4096
PERIOD_BYTES_AHEAD = 2048  # at which a large result is prefetched, or two tiles if that is further
PERIOD_TILE_VECTORS = 8
EDGE_TILE_VECTORS = 4  # of a wide cell's channels, or planes
LONE_CELL_BYTES = 2048  # cells as wide as this are taken one at a time
PERIOD_TERM_CYCLES = 1  # these two are for a vector
PERIOD_SUM_CYCLES = 2.1, 1.1  # with a mask, and of a wide cell's channels
PERIOD_STEP_CYCLES = 1.2  # and these for a tile: to find a term in a row of the kernel, and to start a part
PERIOD_TILE_CYCLES = 6
MASKED_TERM_CYCLES = 5.7  # at an edge, if a vector holds several periods; the store's mask counts as two
PERIOD_ROW_CYCLES = 24

# The copy kernel
COPY_CYCLES_PER_LINE = 6
COPY_BOX_BYTES = L2_ROOM // 4
COPY_PLANE_BYTES = L2_ROOM // 16

# Weight gradients. The shares do not depend on the thread count, so neither do the bits of the result.
LEAST_GRADIENT_JOBS = 4
MOST_GRADIENT_JOBS = 64
GRADIENT_JOB_CYCLES = 2_000_000  # beyond the least, a job should take this long
LEAST_SHARE_PIXELS = 768  # fewer would not repay a partial sum
LEAST_DEPTHWISE_SHARE_PIXELS = 192
MOST_PARTIAL_BYTES = 16 << 20
BYTES_PER_ADDITION = 16 << 10
LEAST_BAND_INPUTS = 16
MOST_BAND_CHANNELS = 512
PLANAR_GRADIENT_CHANNELS = 16  # in one band
BAND_SUM_BYTES = L2_ROOM // 2
BAND_SLOT_BYTES = 2 * L2_BYTES  # Winograd's, which are fetched a tile ahead of their use
DEPTHWISE_GRADIENT_BLOCKS = 4  # in a band; the pixels of a wider one push each other out of the first-level cache
DEPTHWISE_HALO_BYTES = L2_ROOM // 2
MOST_GRADIENT_POSITIONS = 14 if VECTOR_BYTES == LINE else 8  # these two are a depthwise tile's; more would spill
MOST_GRADIENT_PIECE_TAPS = 8 if REGISTERS > 16 else 4
MOST_GRADIENT_READS = 9  # each needs a general register for its offset
MOST_ADJACENT_READS = 16
MOST_GRADIENT_COLUMNS = 4
GRADIENT_BATCH_BYTES = L2_ROOM  # of the copies of x and dy
PLANAR_GRADIENT_PIXELS = 4096  # in a batch, which is summed in registers
DENSE_GRADIENT_PIXELS = 768
LEAST_GRADIENT_PIXELS = 96
PREFETCHED_COPY_BYTES = 4 * L2_BYTES  # of x and dy; with fewer, prefetching costs more than it saves
PREFETCHED_STREAM_BYTES = 32 << 20  # likewise, if dy is read in place
LEAST_PREFETCHED_RUN = 2 * LINE  # shorter ones cost more to list than to wait for
CROWDED_PITCH = 4096  # pixels a multiple of this apart are copied, or they would share a few cache sets
GRADIENT_BOX_ROWS = 8
GRADIENT_BOX_WIDTH = 64
MOST_WINOGRAD_GRADIENT_TAPS = 256
WINOGRAD_GRADIENT_PATCHES = 80  # in a batch
WINOGRAD_GRADIENT_BLOCK = 64  # these two leave room in the chain of additions for the transforms
WINOGRAD_GRADIENT_BATCHES = 24
GRADIENT_PRODUCT_CYCLES = 1.09  # for each that its tile should take
PLANAR_GRADIENT_SLOWDOWN = 1.65
BUNDLE_CYCLES = 3  # for a vector
PARTIAL_BYTE_CYCLES = 0.12
GRADIENT_TAP_CYCLES = 0.54  # these three are the depthwise core's
GRADIENT_PIXEL_CYCLES = 5
GRADIENT_SUM_CYCLES = 1.2
FACTOR_CYCLES = 3.9  # these three are Winograd's: to make a vector of factors,
SLOT_STEPS = 4  # and, in steps of the tile, to add to a slot and to gather it
GATHER_STEPS = 9

# Formulas and moments
STREAMED_VECTOR_CYCLES = 3  # to read or write one that is in the second-level cache or beyond
STREAMED_JOB_CYCLES = 100_000
MOMENT_PARTS = 16  # of all the sets together
LEAST_MOMENT_ROWS = 64  # in a part
MOMENT_BLOCK_ROWS = 32  # summed in registers, between additions to a part's sums

# Gradients of max and min pools
SELECTION_HALO_BYTES = L2_ROOM // 2  # a job holds up to two such copies
SELECTION_PREFETCH_BYTES = 2048  # ahead of each load, since a row's windows follow each other
SELECTION_VECTORS = 4  # of adjacent channels, in a job
SELECTION_UNROLLED_TAPS = 3  # along each axis

# Missing cells
OMIT_PLANE_BYTES = L2_ROOM // 6  # a job holds four such planes
OMIT_WINDOWS_PER_BOX = 6  # an axis is halved only while a box is this many windows long
OMIT_MOST_PLANES = 6  # unless its halo is this many times too large, and then while it is two
OMIT_ROW_CELLS = 48  # a row counts as having a window this much longer
OMIT_CYCLES_PER_VECTOR = 12  # to gather, split, merge and store

# Chains of layers
LONGEST_CHAIN = 4
CHAIN_BYTES = L2_BYTES * 3 // 4  # for the weights, and a slab of each result in between
SLAB_CYCLES = 1500  # to start one layer on one slab
BARRIER_CYCLES = 3000  # for each thread
SHARED_BYTES_PER_CYCLE = 16  # of data that may be in another core's cache
SPILLED_BYTES_PER_CYCLE = 8  # in addition, of data that outgrows the second-level caches

# Microbatches
MICROBATCH_BYTES = L3_BYTES // 2  # of one pass's tensors
MICROBATCH_CYCLES = 30_000  # to start one pass on one, and wait for it
REREAD_WEIGHT_CYCLES = 0.3  # for a byte, which the other layers have pushed out of the cache

# Costs that choose between the kernels for a convolution. `python -m bench.fit` fits these to timings of random layers.
BOX_CYCLES = 97  # to find one, and call stage and finish on it
LISTED_ROW_CYCLES = 13  # of a halo that is read in place
LISTED_CELL_CYCLES = 0.25
MOVE_CYCLES = 40  # to start one
MOVED_LINE_CYCLES = 1.2
MOVED_VECTOR_CYCLES = 1.6
MOVED_CELL_CYCLES = 1.1  # one at a time
SHUFFLE_CYCLES = 0.4  # for each vector that goes into one
TRANSPOSE_CYCLES = 3.5  # for each vector of a square
PART_TRANSPOSE_CYCLES = 3
SPREAD_CYCLES = 3.7  # for each further store
SPACED_READ_CYCLES = 0.21  # for each cell that a transposition skips
STAGED_BYTE_CYCLES = 0.019
SPILLED_BYTE_CYCLES = 0.044  # of a copy that outgrows the cache
LENT_BYTE_CYCLES = 0.014  # of rows that are read in place
AWAITED_BYTE_CYCLES = 0.017  # of an input that is far larger than the caches
COPIED_VECTOR_CYCLES = 0.52
FINISHED_BYTE_CYCLES = 0.0065
CROWDED_RESULT_CYCLES = 0.092  # for a byte of planes that share cache sets
WEIGHT_BYTE_CYCLES = 0.0075  # to read it for the first time
DISTANT_BYTE_CYCLES = 0.034  # and from beyond the second-level cache
PACKED_BYTE_CYCLES = 0.099
UNCACHED_BYTE_CYCLES = 0.19
PRODUCT_CYCLES = 0.88  # direct: for each that its tile should take
NARROW_PRODUCT_CYCLES = 1  # in a tile one vector wide
SPAN_CYCLES = 1.2  # for one pixel of a tile
PRODUCT_SUM_CYCLES = 1.9
PIXEL_CYCLES = 1.1
WINOGRAD_PRODUCT_CYCLES = 0.95  # Winograd
INPUT_TRANSFORM_CYCLES = 4.4  # for a vector at one point
BFLOAT16_TRANSFORM_CYCLES = 2.6
OUTPUT_TRANSFORM_CYCLES = 3.1
PATCH_CYCLES = 5.1
TRANSFORMED_WEIGHT_CYCLES = 0.0058  # for a byte
SPILLED_WEIGHT_CYCLES = 0.018  # in addition, if the transformed weights outgrow the cache
STREAMED_WEIGHT_CYCLES = 0.0072
AWAITED_WEIGHT_CYCLES = 0.16  # for a byte from beyond the last-level cache
SPILLED_PATCH_CYCLES = 0.062  # for a transformed byte, if a batch outgrows the cache
INNER_PRODUCT_CYCLES = 0.8  # inner products: for each that its tile should take
INNER_DOT_CYCLES = 0.95  # likewise, of dot products
INNER_RUN_CYCLES = 0.35  # for one pixel of a tile
INNER_PART_CYCLES = 0.5  # for each load of a run's last vector, if that is not full
INNER_SPILLED_CYCLES = 0.12  # for each load, if a tile's operands outgrow the first-level cache
INNER_STREAMED_CYCLES = 0.15  # in addition, if its weights alone do,
INNER_CROWDED_CYCLES = 0.28  # and if a block's weights crowd the second-level one
INNER_STRADDLING_CYCLES = 0.12  # for each load that may lie in two cache lines
INNER_SUM_CYCLES = 0.78
INNER_STORE_CYCLES = 2.5
INNER_WEIGHT_BYTE_CYCLES = 0.01
INNER_PACKED_BYTE_CYCLES = 0.088
INNER_PACKED_TAP_CYCLES = 1.7  # of each output
INNER_DISTANT_BYTE_CYCLES = 0.012
SHALLOW_PRODUCT_CYCLES = 0.42  # shallow
SHALLOW_TERM_CYCLES = 0.17
SHALLOW_STORE_CYCLES = 0.59
SHALLOW_PIXEL_CYCLES = 0.1
SHALLOW_ROW_CYCLES = 20
DEPTHWISE_TAP_CYCLES = 0.38  # depthwise
GROUPED_TAP_CYCLES = 0.34
SPARSE_TAP_CYCLES = 1
DEPTHWISE_LOAD_CYCLES = 0.26
COPIED_LOAD_CYCLES = 0.42
STRADDLING_LOAD_CYCLES = 0.28  # in addition, if it may lie in two cache lines,
SPILLED_LOAD_CYCLES = 0.55  # and if a row of windows outgrows the first-level cache
DEPTHWISE_TERM_CYCLES = 3.1
DEPTHWISE_SUM_CYCLES = 1.4
SLIDE_CYCLES = 0.5
SWEEP_PRODUCT_CYCLES = 0.91  # planar: for each that its tile should take
SIGNAL_PRODUCT_CYCLES = 0.86
SWEEP_SPILLED_CYCLES = 0.39  # for each term of a vector, if a tile's inputs outgrow the first-level cache
NARROW_TAP_CYCLES = 3.7
SWEEP_TERM_CYCLES = 0.42
NARROW_TERM_CYCLES = 0.27
SWEEP_SUM_CYCLES = 1.4
SWEEP_CYCLES = 21
PACKED_CELL_CYCLES = 1.4
LISTED_TERM_CYCLES = 0.67
STENCIL_TAP_CYCLES = 1.5  # stencil
JOINED_TAP_CYCLES = 0.77
STENCIL_CONVERT_CYCLES = 0.3
STENCIL_SUM_CYCLES = 1.7
STENCIL_EDGE_CYCLES = 0.92
LONE_EDGE_CYCLES = 1.9
EDGE_SUM_CYCLES = 1.2
STENCIL_ROW_CYCLES = 1.5
STENCIL_TERM_CYCLES = 0.31
STENCIL_PLANE_CYCLES = 77
LISTED_TAP_CYCLES = 13
