// Runs a kernel's blocks one after another, each thread as a fibre.
//
// It is as unkind as the hardware may be. A warp runs as far ahead of the others as barriers allow, in an order that
// changes from block to block. Shared memory starts as NaN. Asynchronous copies and products take effect only when they
// are awaited, and tensor cores truncate as they add. Products see only the writes to shared memory that a
// proxy fence has published. Fragment layouts follow the PTX manual's figures.
#define MACHINE
#include "device.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <vector>

Dimensions threadIdx, blockIdx, blockDim, gridDim;

// For the tests of the check that tensor-core kernels must pass.
enum { NO_FAULT, A_LOST_TERM, A_LOST_BIT };
int planted_fault = NO_FAULT;

namespace {

constexpr size_t STACK_BYTES = 1 << 18, SHARED_ROOM = 1 << 18, GUARD_BYTES = 1 << 20;
constexpr Word SHARED_BASE = 1024;  // the driver keeps the first addresses
constexpr int MOST_THREADS = 1024;

struct Copy {
  void* to;
  char bytes[16];
};
struct Product {
  Format format;
  int columns;
  float* sums;
  Descriptor a, b;
};
struct BulkCopy {
  char* to;
  const void* from;
  Word bytes;
};
struct Barrier {
  Word count, arrived, parity;
  std::vector<BulkCopy> copies;
  std::vector<unsigned> waiting;
};

struct Thread {
  ucontext_t context;
  std::vector<Copy> copies, earlier_copies;
  std::vector<Product> products;
  bool registers_fenced;
  const void* offered[2];  // to the rest of its warp
};

Thread threads[MOST_THREADS];
ucontext_t scheduler;
std::deque<unsigned> ready;
std::vector<unsigned> at_barrier, at_team_barrier, at_warp_barrier[MOST_THREADS / 32];
unsigned finished, blocks_run;
std::map<Word, Barrier> barriers;
char *shared, published[SHARED_ROOM];
size_t shared_bytes;
const char* fault;
void (*body)(const void*);
const void* arguments;

char* reserve(size_t bytes) {
  char* start = (char*)mmap(nullptr, bytes + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(start + GUARD_BYTES, bytes, PROT_READ | PROT_WRITE);
  return start + GUARD_BYTES;
}

void require(bool condition, const char* message) {
  if (!condition && !fault) fault = message;
}

Thread& self() { return threads[threadIdx.x]; }
Thread& lane(int number) { return threads[threadIdx.x / 32 * 32 + number]; }

void wait_in(std::vector<unsigned>& waiting, unsigned count) {
  waiting.push_back(threadIdx.x);
  if (waiting.size() == count) {
    ready.insert(ready.begin(), waiting.begin(), waiting.end());
    waiting.clear();
  }
  swapcontext(&self().context, &scheduler);
}

void meet_warp() { wait_in(at_warp_barrier[threadIdx.x / 32], 32); }

void run_thread() {
  body(arguments);
  require(self().copies.empty() && self().earlier_copies.empty() && self().products.empty(),
          "a thread ended with work in flight");
  finished++;
}

const Word* shared_words(Word address, const char* memory = shared) {
  const bool valid = address % 16 == 0 && address >= SHARED_BASE && address - SHARED_BASE + 16 <= shared_bytes;
  require(valid, "a matrix row is misaligned, or outside shared memory");
  return (const Word*)(memory + (valid ? address - SHARED_BASE : 0));
}

// The numbers in the 32 bytes that one instruction takes of a row or a column.
struct Operand {
  float numbers[16] = {};

  template <class WordAt>
  Operand(Format format, WordAt word_at) {
    static const std::vector<float> halves = [] {
      std::vector<float> all(1 << 16);
      for (Word bits = 0; bits < all.size(); bits++) all[bits] = from_half(bits);
      return all;
    }();
    for (int i = 0; i < 8; i++) {
      const Word word = word_at(i);
      if (format == Format::tf32) numbers[i] = __uint_as_float(word & ~0u << (planted_fault == A_LOST_BIT ? 14 : 13));
      else if (format == Format::half) numbers[i] = halves[word & 0xffff], numbers[8 + i] = halves[word >> 16];
      else numbers[i] = __uint_as_float(word << 16), numbers[8 + i] = __uint_as_float(word & 0xffff0000);
    }
  }
};

// Adds to a lane's four sums of a 16 by 8 tile. Lane 4g + t holds columns 2t and 2t + 1 of row g, then of row g + 8.
template <class Column>
void add_tile(float* sums, const Operand (&rows)[2], Column column_at) {
  for (int j = 0; j < 2; j++) {
    const Operand column = column_at(threadIdx.x % 4 * 2 + j);
    for (int i = 0; i < 2; i++) {
      float& sum = sums[2 * i + j];
      double exact = sum;
      const bool loses_a_term = planted_fault == A_LOST_TERM && blockIdx.x == gridDim.x - 1 && threadIdx.x == 37;
      for (int k = loses_a_term; k < 16; k++) exact += double(rows[i].numbers[k]) * column.numbers[k];
      sum = exact;
      if (std::isfinite(sum) && std::abs(sum) > std::abs(exact)) sum = __uint_as_float(__float_as_uint(sum) - 1);
    }
  }
}

// An operand of wgmma is made of core matrices of 8 rows by 16 bytes. Its descriptor has, in units of 16 bytes, the
// first one's address in bits 0-13, the step to the next along K in bits 16-29, and to the next 8 rows in bits 32-45.
Operand described(Format format, Descriptor descriptor, int row) {
  const Word first = (descriptor & 0x3fff) + row / 8 * (descriptor >> 32) + row % 8;
  const Word* pieces[] = {shared_words(16 * first, published),
                          shared_words(16 * (first + (descriptor >> 16 & 0x3fff)), published)};
  return {format, [&](int word) { return pieces[word / 4][word % 4]; }};
}

Barrier& barrier_at(Word address) {
  require(barriers.count(address), "a barrier was used before it was made");
  return barriers[address];
}

}  // namespace

void __syncthreads() { wait_in(at_barrier, blockDim.x); }
void meet(int team) { wait_in(at_team_barrier, team); }

char* shared_memory() { return shared; }
Word shared_address(const void* pointer) { return (const char*)pointer - shared + SHARED_BASE; }

float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
unsigned short to_half(double value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
float to_tf32(float value) {
  return __uint_as_float((__float_as_uint(value) + (std::isfinite(value) ? 0x1000 : 0)) & 0xffffe000);
}

void start_copy(void* to, const void* from, bool reads) {
  require(((size_t)to | (size_t)from) % 16 == 0, "an asynchronous copy is misaligned");
  self().copies.push_back({to, {}});
  if (reads) std::memcpy(self().copies.back().bytes, from, 16);
  std::memset(to, 0xff, 16);
}

void await_earlier_copies() {
  for (const Copy& copy : self().earlier_copies) std::memcpy(copy.to, copy.bytes, 16);
  self().earlier_copies = std::move(self().copies);
  self().copies.clear();
}

void await_copies() { await_earlier_copies(), await_earlier_copies(); }

void load_matrices(Word (&words)[4], Word row) {
  self().offered[0] = shared_words(row);
  meet_warp();
  for (int m = 0; m < 4; m++) words[m] = ((const Word*)lane(8 * m + threadIdx.x % 32 / 4).offered[0])[threadIdx.x % 4];
  meet_warp();
}

// Lane 4g + t holds words t and t + 4 of B's column g, and of A's rows g and g + 8, in the order row, row, word, word.
void warp_multiply(Format format, float* sums, const Word* a, const Word* b) {
  self().offered[0] = a, self().offered[1] = b;
  meet_warp();
  const auto held = [](int g, int word, int operand) { return (const Word*)lane(4 * g + word % 4).offered[operand]; };
  const auto row = [&](int half) -> Operand {
    return {format, [&](int word) { return held(threadIdx.x % 32 / 4, word, 0)[half + word / 4 * 2]; }};
  };
  add_tile(sums, {row(0), row(1)}, [&](int column) -> Operand {
    return {format, [&](int word) { return held(column, word, 1)[word / 4]; }};
  });
  meet_warp();
}

void fence_registers() { self().registers_fenced = true; }
void fence_shared() { std::memcpy(published, shared, shared_bytes); }

void start_product(Format format, int columns, float* sums, Descriptor a, Descriptor b) {
  require(blockDim.x % 128 == 0, "wgmma needs whole warpgroups");
  require(self().registers_fenced, "wgmma was started without wgmma.fence");
  require(((a | b) & ~0x3fff3fff3fffull) == 0, "only descriptors without swizzling are emulated");
  for (const Product& other : self().products)
    require(other.columns == columns || sums >= other.sums + other.columns / 2 || other.sums >= sums + columns / 2,
            "products of two shapes are in flight on the same sums");
  self().products.push_back({format, columns, sums, a, b});
}

void await_products() {
  const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  for (const auto& [format, columns, sums, a, b] : self().products) {
    const Operand rows[] = {described(format, a, row), described(format, a, row + 8)};
    for (int first = 0; first < columns; first += 8)
      add_tile(sums + first / 2, rows, [&](int column) { return described(format, b, first + column); });
  }
  self().products.clear();
  self().registers_fenced = false;
}

void make_barrier(Word barrier, Word count) { barriers[barrier] = {count, 0, 0, {}, {}}; }

void arrive(Word address) {
  Barrier& barrier = barrier_at(address);
  if (++barrier.arrived < barrier.count) return;
  barrier.arrived = 0, barrier.parity ^= 1;
  ready.insert(blocks_run % 2 ? ready.begin() : ready.end(), barrier.waiting.begin(), barrier.waiting.end());
  barrier.waiting.clear();
}

void await_barrier(Word address, Word parity) {
  Barrier& barrier = barrier_at(address);
  while (barrier.parity == parity) wait_in(barrier.waiting, 0);
  for (const auto& [to, from, bytes] : barrier.copies)
    std::memcpy(to, from, bytes), std::memcpy(published + (to - shared), from, bytes);
  barrier.copies.clear();
}

void start_bulk_copy(void* to, const void* from, Word bytes, Word barrier) {
  require(((size_t)to | (size_t)from | bytes) % 16 == 0, "a bulk copy is misaligned");
  std::memset(to, 0xff, bytes), std::memset(published + ((char*)to - shared), 0xff, bytes);
  barrier_at(barrier).copies.push_back({(char*)to, from, bytes});
  arrive(barrier);
}

// What -fsanitize=alignment calls.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) { require(false, "a misaligned access"); }

// Returns what went wrong, or null.
extern "C" const char* launch(void (*kernel)(const void*), const void* values, unsigned blocks, unsigned count,
                              size_t bytes) {
  static char *const stacks = reserve(MOST_THREADS * STACK_BYTES), *const room = reserve(SHARED_ROOM);
  body = kernel, arguments = values, fault = nullptr, shared_bytes = bytes;
  shared = room + (SHARED_ROOM - bytes) / 16 * 16;  // so that an overrun meets the guard pages
  gridDim = {blocks, 1, 1}, blockDim = {count, 1, 1};
  for (blockIdx.x = 0; blockIdx.x < blocks && !fault; blockIdx.x++) {
    std::memset(shared, 0xff, bytes), std::memset(published, 0xff, bytes);
    finished = 0, blocks_run++;
    at_barrier.clear(), at_team_barrier.clear(), barriers.clear();
    for (unsigned number = 0; number < count; number++) {
      Thread& thread = threads[number];
      thread.copies.clear(), thread.earlier_copies.clear(), thread.products.clear();
      at_warp_barrier[number / 32].clear();
      thread.registers_fenced = false;
      getcontext(&thread.context);
      thread.context.uc_stack = {stacks + number * STACK_BYTES, 0, STACK_BYTES};
      thread.context.uc_link = &scheduler;
      makecontext(&thread.context, run_thread, 0);
      blocks_run % 2 ? ready.push_back(number) : ready.push_front(number);
    }
    while (!ready.empty()) {
      threadIdx.x = ready.front();
      ready.pop_front();
      swapcontext(&scheduler, &self().context);
    }
    require(finished == count, "some threads wait at a barrier that others never reach");
  }
  return fault;
}
