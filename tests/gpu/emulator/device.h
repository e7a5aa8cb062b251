// CUDA's keywords and built-ins for a host compiler, and kernels/ptx.cuh in terms of machine.cpp.
// It includes no other header, since hundreds of kernels are compiled against it.
#pragma once
#define CONVJIT_PTX
#define RELAXED 0

#define __device__
#define __global__ __attribute__((visibility("default")))
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

using Word = unsigned;
using Descriptor = unsigned long long;
enum class Format { half, bfloat, tf32 };
struct Dimensions { unsigned x, y, z; };

#pragma GCC visibility push(default)
extern Dimensions threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
char* shared_memory();
Word shared_address(const void* pointer);
float from_half(unsigned short bits);
unsigned short to_half(double value);
void start_copy(void* to, const void* from, bool reads = true);
void await_copies();
void await_earlier_copies();
float to_tf32(float value);
void load_matrices(Word (&words)[4], Word row);
void warp_multiply(Format format, float* sums, const Word* a, const Word* b);
void start_product(Format format, int columns, float* sums, Descriptor a, Descriptor b);
void fence_registers();
void fence_shared();
void await_products();
void make_barrier(Word barrier, Word count);
void arrive(Word barrier);
void await_barrier(Word barrier, Word parity);
void start_bulk_copy(void* to, const void* from, Word bytes, Word barrier);
void meet(int team);
#pragma GCC visibility pop

template <Format FORMAT>
void warp_multiply(float* sums, const Word (&a)[4], const Word* b) { warp_multiply(FORMAT, sums, a, b); }

template <Format FORMAT, int COLUMNS>
void start_product(float* sums, Descriptor a, Descriptor b) { start_product(FORMAT, COLUMNS, sums, a, b); }

inline int warpgroup_number() { return threadIdx.x / 128; }
template <int TEAM> void meet() { meet(TEAM); }
template <int LEFT> void give_up_registers() {}
template <int WANTED> void take_registers() {}
template <class T> void pin(T&) {}
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }

inline float __uint_as_float(Word bits) { return __builtin_bit_cast(float, bits); }
inline Word __float_as_uint(float value) { return __builtin_bit_cast(Word, value); }

#ifndef MACHINE
#define OVERLOADS(name)                                            \
  inline float name(float v) { return __builtin_##name##f(v); } \
  inline double name(double v) { return __builtin_##name(v); }
OVERLOADS(rint) OVERLOADS(exp) OVERLOADS(expm1) OVERLOADS(erfc) OVERLOADS(tanh) OVERLOADS(sqrt)
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#endif
