// Every instruction that C++ cannot spell. The tests define the guard, and bring their own for the host.
#ifndef CONVJIT_PTX
#define CONVJIT_PTX

using Word = unsigned;

__device__ inline char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

__device__ inline Word shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ inline float from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline unsigned short to_half(double value) {
  unsigned short bits;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
  return bits;
}

// Starts a copy of 16 bytes to shared memory, or of zeros unless `reads`. Before sm_80 it also finishes it.
__device__ inline void start_copy(void* to, const void* from, bool reads = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :: "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(reads ? 16 : 0) : "memory");
#else
  *(int4*)to = reads ? *(const int4*)from : int4{};
#endif
}

// Waits for this thread's copies.
__device__ inline void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// What follows needs sm_80.

// Waits for those that this thread started before it last called this.
__device__ inline void await_earlier_copies() {
  asm volatile("cp.async.commit_group; cp.async.wait_group 1;" ::: "memory");
}

enum class Format { half, bfloat, tf32 };

__device__ inline float to_tf32(float value) {
  Word bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// Lanes 8m to 8m + 7 name the 16-byte rows of matrix m; lane 4r + c gets word c of each matrix's row r.
__device__ inline void load_matrices(Word (&words)[4], Word row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory");
}

// A warp adds the product of 16 rows and 8 columns, each 32 bytes long, to `sums`.
template <Format FORMAT>
__device__ inline void warp_multiply(float* sums, const Word (&a)[4], const Word* b) {
#define MMA(shape)                                                                                              \
  asm volatile("mma.sync.aligned." shape ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (FORMAT == Format::half) MMA("m16n8k16.row.col.f32.f16.f16");
  if constexpr (FORMAT == Format::bfloat) MMA("m16n8k16.row.col.f32.bf16.bf16");
  if constexpr (FORMAT == Format::tf32) MMA("m16n8k8.row.col.f32.tf32.tf32");
#undef MMA
}

// What follows needs sm_90a.

using Descriptor = unsigned long long;

#define NAMES_8 "%2, %3, %4, %5, %6, %7, %8, %9"
#define NAMES_16 NAMES_8 ", %10, %11, %12, %13, %14, %15, %16, %17"
#define NAMES_32 NAMES_16 ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define NAMES_64 \
  NAMES_32 ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49" \
  ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 32)
#define WGMMA(shape, count, flags)                                                                   \
  asm volatile("wgmma.mma_async.sync.aligned." shape " {" NAMES_##count "}, %0, %1, 1, " flags ";" \
               : "+l"(a), "+l"(b), SUMS_##count(0))
#define WIDTH(columns, count)                                                                                  \
  if constexpr (COLUMNS == columns) {                                                                          \
    if constexpr (FORMAT == Format::half) WGMMA("m64n" #columns "k16.f32.f16.f16", count, "1, 1, 0, 0");     \
    if constexpr (FORMAT == Format::bfloat) WGMMA("m64n" #columns "k16.f32.bf16.bf16", count, "1, 1, 0, 0"); \
    if constexpr (FORMAT == Format::tf32) WGMMA("m64n" #columns "k8.f32.tf32.tf32", count, "1, 1");          \
  }

// Four warps start to add the product of 64 rows and COLUMNS columns, each 32 bytes long, to their sums. Neither those
// nor the operands may be touched until `await_products`.
template <Format FORMAT, int COLUMNS>
__device__ inline void start_product(float* sums, Descriptor a, Descriptor b) {
  static_assert(COLUMNS == 16 || COLUMNS == 32 || COLUMNS == 64 || COLUMNS == 128);
  WIDTH(16, 8) WIDTH(32, 16) WIDTH(64, 32) WIDTH(128, 64)
}
#undef WIDTH

// Comes between writing registers and starting products that use them.
__device__ inline void fence_registers() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Comes between writing shared memory and the barrier after which products or bulk copies use it.
__device__ inline void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void await_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from moving arithmetic on a register across a fence or a wait.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
__device__ inline void pin(Word& value) { asm volatile("" : "+r"(value) :: "memory"); }

// A barrier in shared memory ends a phase, and starts the next, each time that `count` threads have arrived.
__device__ inline void make_barrier(Word barrier, Word count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(count) : "memory");
}

__device__ inline void arrive(Word barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// Waits while the barrier is in a phase of this parity.
__device__ inline void await_barrier(Word barrier, Word parity) {
  asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN;}"
               :: "r"(barrier), "r"(parity) : "memory");
}

// Starts a copy to shared memory, which counts as this thread's arrival once it is complete.
__device__ inline void start_bulk_copy(void* to, const void* from, Word bytes, Word barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :: "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(barrier) : "memory");
}

// `__syncthreads` for one team of whole warps.
template <int TEAM>
__device__ inline void meet() { asm volatile("barrier.sync 1, %0;" :: "n"(TEAM) : "memory"); }

// The shuffle tells the compiler that a warp agrees on it.
__device__ inline int warpgroup_number() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

template <int LEFT>
__device__ inline void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(LEFT)); }
template <int WANTED>
__device__ inline void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(WANTED)); }

#endif
