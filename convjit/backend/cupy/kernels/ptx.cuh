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

// Starts a copy of 16 bytes to shared memory. Before sm_80 it also finishes it.
__device__ inline void start_copy(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;"
               :: "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)) : "memory");
#else
  *(int4*)to = *(const int4*)from;
#endif
}

// Waits for this thread's copies.
__device__ inline void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// What follows needs sm_80, and the warpgroup instructions sm_90a.

enum class Format { half, bfloat, tf32 };

__device__ inline Word to_tf32(float value) {
  Word bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

__device__ inline Word to_bfloat_pair(float low, float high) {
  Word pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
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

// Four warps start the same for 64 rows and 64 columns, which `b` describes in shared memory. Unless `keep`, the
// product replaces the sums. Neither they nor `a` may be touched until `await_products`.
template <Format FORMAT>
__device__ inline void start_product(float* sums, const Word (&a)[4], unsigned long long b, int keep) {
#define EIGHT(i)                                                                                              \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), "+f"(sums[i + 5]), \
      "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define WGMMA(shape, flags)                                                                                   \
  asm volatile("{.reg .pred keep; setp.ne.b32 keep, %37, 0; wgmma.mma_async.sync.aligned." shape              \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19,"  \
               " %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, keep, " \
               flags ";}"                                                                                     \
               : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)                                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(keep))
  if constexpr (FORMAT == Format::half) WGMMA("m64n64k16.f32.f16.f16", "1, 1, 0");
  if constexpr (FORMAT == Format::bfloat) WGMMA("m64n64k16.f32.bf16.bf16", "1, 1, 0");
  if constexpr (FORMAT == Format::tf32) WGMMA("m64n64k8.f32.tf32.tf32", "1, 1");
#undef WGMMA
#undef EIGHT
}

// Comes between writing registers and starting products that use them, and between products of two shapes.
__device__ inline void fence_registers() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Comes between writing shared memory and the barrier after which `start_product` reads it.
__device__ inline void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void await_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from moving arithmetic on a register across a fence or a wait.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
__device__ inline void pin(Word& value) { asm volatile("" : "+r"(value) :: "memory"); }

#endif
