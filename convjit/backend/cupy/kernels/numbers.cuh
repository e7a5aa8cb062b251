// The cell types, conversions between them, and vectors of them.
#pragma once
#include "ptx.cuh"

struct Half {
  unsigned short bits;
};
struct BFloat {
  unsigned short bits;
};

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;
template <class T>
constexpr bool is_whole = !(same<T, float> || same<T, double> || same<T, Half> || same<T, BFloat>);

template <class T>
constexpr long long highest = ~0ull >> (64 - 8 * sizeof(T) + (T(-1) < T(0)));
template <class T>
constexpr long long lowest = T(-1) < T(0) ? -highest<T> - 1 : 0;

// Rounds half to even. An integer result saturates, with NaN as 0.
template <class To, class From>
__device__ inline To convert(From value) {
  if constexpr (same<To, From>) {
    return value;
  } else if constexpr (same<From, Half>) {
    return convert<To>(from_half(value.bits));
  } else if constexpr (same<From, BFloat>) {
    return convert<To>(__uint_as_float(Word(value.bits) << 16));
  } else if constexpr (same<To, Half>) {
    if constexpr (same<From, float>) return {to_half(value)};
    else return {to_half(double(value))};
  } else if constexpr (same<To, BFloat>) {
    const float single = value;
    const Word bits = __float_as_uint(single);
    return {(unsigned short)(single != single ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (!is_whole<To>) {
    return To(value);
  } else if constexpr (is_whole<From>) {
    const long long wide = value;
    return To(wide > highest<To> ? highest<To> : wide < lowest<To> ? lowest<To> : wide);
  } else {
    const From whole = rint(value);
    if (whole >= From(highest<To>)) return To(highest<To>);
    return whole > From(lowest<To>) ? To(whole) : value == value ? To(lowest<To>) : To(0);
  }
}

template <int BYTES>
constexpr int widest_access = (BYTES | 16) & -(BYTES | 16);

// V cells that move in as few instructions as their alignment allows.
template <class T, int V>
struct alignas(widest_access<sizeof(T) * V>) Pack {
  T cells[V];
  __device__ T& operator[](int i) { return cells[i]; }
  __device__ const T& operator[](int i) const { return cells[i]; }
};

template <int V, class T>
__device__ inline Pack<T, V>& pack_at(T* first) {
  return *(Pack<T, V>*)first;
}
template <int V, class T>
__device__ inline const Pack<T, V>& pack_at(const T* first) {
  return *(const Pack<T, V>*)first;
}

template <int V, class T>
__device__ inline bool is_aligned(const T* first) {
  return (unsigned long long)first % alignof(Pack<T, V>) == 0;
}

template <class To, class From, int V>
__device__ inline Pack<To, V> convert_each(const Pack<From, V>& from) {
  Pack<To, V> to;
#pragma unroll
  for (int i = 0; i < V; i++) to[i] = convert<To>(from[i]);
  return to;
}
