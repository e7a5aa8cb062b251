// Runs a kernel's blocks one after another, each thread as a fibre.
//
// It is as unkind as the hardware may be. A warp runs as far ahead of the others as barriers allow, in an order that
// changes from block to block. Shared memory starts as NaN. Asynchronous copies and products take effect only when they
// are awaited, and tensor cores truncate as they add. Fragment layouts follow the PTX manual's figures.
#define MACHINE
#include "device.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <vector>

Dimensions threadIdx, blockIdx, blockDim, gridDim;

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
  float* sums;
  const Word* a;
  unsigned long long b;
  bool keep;
};

struct Thread {
  ucontext_t context;
  std::vector<Copy> copies;
  std::vector<Product> products;
  bool registers_fenced, shared_fenced;
  const void* offered[2];  // to the rest of its warp
};

Thread threads[MOST_THREADS];
ucontext_t scheduler;
std::deque<unsigned> ready;
std::vector<unsigned> at_barrier, at_warp_barrier[MOST_THREADS / 32];
unsigned finished, blocks_run;
bool fenced_so_far, fenced_at_barrier;
char* shared;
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
  require(self().copies.empty() && self().products.empty(), "a thread ended with work in flight");
  finished++;
}

const Word* shared_words(Word address) {
  const bool valid = address % 16 == 0 && address >= SHARED_BASE && address - SHARED_BASE + 16 <= shared_bytes;
  require(valid, "a matrix row is misaligned, or outside shared memory");
  return (const Word*)(shared + (valid ? address - SHARED_BASE : 0));
}

Word to_bfloat(float value) {
  const Word bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

double word_product(Format format, Word a, Word b) {
  const auto product = [](Word x, Word y) { return double(__uint_as_float(x)) * __uint_as_float(y); };
  if (format == Format::tf32) return product(a & 0xffffe000, b & 0xffffe000);
  if (format == Format::bfloat) return product(a << 16, b << 16) + product(a & 0xffff0000, b & 0xffff0000);
  return double(from_half(a)) * from_half(b) + double(from_half(a >> 16)) * from_half(b >> 16);
}

// Adds to a lane's four sums of one 16 by 8 tile. Lane 4g + t holds, of A, words t and t + 4 of rows g and g + 8 (in
// the order row, row, word, word), and of the sums, columns 2t and 2t + 1 of those rows.
template <class WordOfB>
void add_tile(Format format, float* sums, WordOfB word_of_b) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; i++) {
    double sum = sums[i];
    for (int word = 0; word < 8; word++) {
      const Word* a = (const Word*)lane(4 * g + word % 4).offered[0];
      sum += word_product(format, a[i / 2 + word / 4 * 2], word_of_b(2 * t + i % 2, word));
    }
    sums[i] = sum;
    if (std::isfinite(sums[i]) && std::abs(sums[i]) > std::abs(sum)) sums[i] = std::nextafter(sums[i], 0.f);
  }
}

}  // namespace

void __syncthreads() {
  fenced_so_far = self().shared_fenced && (at_barrier.empty() || fenced_so_far);
  if (at_barrier.size() + 1 == blockDim.x) fenced_at_barrier = fenced_so_far;
  self().shared_fenced = false;
  wait_in(at_barrier, blockDim.x);
}

char* shared_memory() { return shared; }
Word shared_address(const void* pointer) { return (const char*)pointer - shared + SHARED_BASE; }

float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
unsigned short to_half(double value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
Word to_bfloat_pair(float low, float high) { return to_bfloat(low) | to_bfloat(high) << 16; }
Word to_tf32(float value) { return (__float_as_uint(value) + (std::isfinite(value) ? 0x1000 : 0)) & 0xffffe000; }

void start_copy(void* to, const void* from) {
  require(((size_t)to | (size_t)from) % 16 == 0, "an asynchronous copy is misaligned");
  self().copies.push_back({to, {}});
  std::memcpy(self().copies.back().bytes, from, 16);
  std::memset(to, 0xff, 16);
}

void await_copies() {
  for (const Copy& copy : self().copies) std::memcpy(copy.to, copy.bytes, 16);
  if (!self().copies.empty()) self().shared_fenced = false;
  self().copies.clear();
}

void load_matrices(Word (&words)[4], Word row) {
  self().offered[0] = shared_words(row);
  meet_warp();
  for (int m = 0; m < 4; m++) words[m] = ((const Word*)lane(8 * m + threadIdx.x % 32 / 4).offered[0])[threadIdx.x % 4];
  meet_warp();
}

// Lane 4g + t holds words t and t + 4 of B's column g.
void warp_multiply(Format format, float* sums, const Word* a, const Word* b) {
  self().offered[0] = a, self().offered[1] = b;
  meet_warp();
  add_tile(format, sums,
           [](int column, int word) { return ((const Word*)lane(4 * column + word % 4).offered[1])[word / 4]; });
  meet_warp();
}

void fence_registers() { self().registers_fenced = true; }
void fence_shared() { self().shared_fenced = true; }

void start_product(Format format, float* sums, const Word* a, unsigned long long b, int keep) {
  require(blockDim.x % 128 == 0, "wgmma needs whole warpgroups");
  require(self().registers_fenced, "wgmma was started without wgmma.fence");
  require(fenced_at_barrier, "wgmma reads shared memory that was written without a proxy fence");
  require((b & ~0x3fff3fff3fffull) == 0, "only descriptors without swizzling are emulated");
  self().products.push_back({format, sums, a, b, keep != 0});
}

// B is made of core matrices of 8 columns by 16 bytes. The descriptor has, in units of 16 bytes, the first one's
// address in bits 0-13, the step to the next along K in bits 16-29, and the step to the next along N in bits 32-45.
void await_products() {
  for (const Product& product : self().products) {
    self().offered[0] = product.a;
    meet_warp();
    if (!product.keep) std::memset(product.sums, 0, 32 * sizeof(float));
    const Word start = product.b & 0x3fff, k_step = product.b >> 16 & 0x3fff, n_step = product.b >> 32 & 0x3fff;
    for (int tile = 0; tile < 8; tile++)
      add_tile(product.format, product.sums + 4 * tile, [&](int column, int word) {
        return shared_words(16 * (start + tile * n_step + word / 4 * k_step + column))[word % 4];
      });
    meet_warp();
  }
  self().products.clear();
  self().registers_fenced = false;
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
    std::memset(shared, 0xff, bytes);
    finished = 0, blocks_run++;
    at_barrier.clear();
    for (unsigned number = 0; number < count; number++) {
      Thread& thread = threads[number];
      thread.copies.clear(), thread.products.clear(), at_warp_barrier[number / 32].clear();
      thread.registers_fenced = thread.shared_fenced = false;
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
