// Vectors of the machine's width, for loops that a compiler does not vectorise well by itself.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include <cmath>

#include "loops.h"

#define CBOPT_UNROLLED _Pragma("GCC unroll 8")
#define CBOPT_INLINE_LAMBDA __attribute__((always_inline))

namespace cbopt::CBOPT_VARIANT {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

template <typename Entry, int kCount>
struct VectorOf {
  typedef Entry Type __attribute__((vector_size(sizeof(Entry) * kCount)));
};
using Pack = VectorOf<float, kWidth>::Type;
using Words = VectorOf<uint32_t, kWidth>::Type;
// These two have the entries of two packs.
using Halves = VectorOf<uint16_t, 2 * kWidth>::Type;
using Shorts = VectorOf<int16_t, 2 * kWidth>::Type;

template <typename Vector>
CBOPT_INLINE Vector Read(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename Vector>
CBOPT_INLINE void Write(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

template <typename Vector>
CBOPT_INLINE Vector Least(Vector a, Vector b) {
  return a < b ? a : b;
}

template <typename Vector>
CBOPT_INLINE Vector Most(Vector a, Vector b) {
  return a > b ? a : b;
}

CBOPT_INLINE float Root(float x) { return std::sqrt(x); }
CBOPT_INLINE double Root(double x) { return std::sqrt(x); }

// Root(x) is the square root. HasNan(a, b) says whether either has one. Spread(halves, packs) makes
// each half the top of a float, and Tops(words) is its inverse. Shorten(shorts, bytes) keeps the
// low bytes, and Lengthen(bytes) is its inverse. LeastOf(halves) is the least entry.
#if defined(__AVX512F__)
CBOPT_INLINE Pack Root(Pack x) { return _mm512_maskz_sqrt_ps(-1, x); }
CBOPT_INLINE bool HasNan(Pack a, Pack b) { return _mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q); }
constexpr Words kPlaces = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
CBOPT_INLINE void Spread(Halves x, Pack* packs) {
  packs[0] = Pack(_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, __m512i(kPlaces << 16), __m512i(x)));
  packs[1] =
      Pack(_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, __m512i((kPlaces + 16) << 16), __m512i(x)));
}
CBOPT_INLINE Halves Tops(const Words* x) {
  const auto odd = __m512i(kPlaces * 0x40004 + 0x30001);
  return Halves(_mm512_permutex2var_epi16(__m512i(x[0]), odd, __m512i(x[1])));
}
CBOPT_INLINE Shorts Lengthen(const int8_t* x) {
  return Shorts(_mm512_cvtepi8_epi16(Read<__m256i>(x)));
}
CBOPT_INLINE Shorts Lengthen(const uint8_t* x) {
  return Shorts(_mm512_cvtepu8_epi16(Read<__m256i>(x)));
}
CBOPT_INLINE void Shorten(Shorts x, void* bytes) {
  Write(bytes, _mm512_maskz_cvtepi16_epi8(-1, __m512i(x)));
}
#elif defined(__AVX2__)
CBOPT_INLINE Pack Root(Pack x) { return _mm256_sqrt_ps(x); }
CBOPT_INLINE bool HasNan(Pack a, Pack b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q));
}
// Instructions that unpack and pack stay within 128 bits, which swapping the middle makes up for.
CBOPT_INLINE __m256i Swapped(__m256i x) { return _mm256_permute4x64_epi64(x, 0xD8); }
CBOPT_INLINE void Spread(Halves x, Pack* packs) {
  packs[0] = Pack(_mm256_unpacklo_epi16(__m256i{}, Swapped(__m256i(x))));
  packs[1] = Pack(_mm256_unpackhi_epi16(__m256i{}, Swapped(__m256i(x))));
}
CBOPT_INLINE Halves Tops(const Words* x) {
  return Halves(Swapped(_mm256_packus_epi32(__m256i(x[0] >> 16), __m256i(x[1] >> 16))));
}
CBOPT_INLINE Shorts Lengthen(const int8_t* x) {
  return Shorts(_mm256_cvtepi8_epi16(Read<__m128i>(x)));
}
CBOPT_INLINE Shorts Lengthen(const uint8_t* x) {
  return Shorts(_mm256_cvtepu8_epi16(Read<__m128i>(x)));
}
CBOPT_INLINE void Shorten(Shorts x, int8_t* bytes) {
  Write(bytes, _mm256_castsi256_si128(Swapped(_mm256_packs_epi16(__m256i(x), __m256i(x)))));
}
CBOPT_INLINE void Shorten(Shorts x, uint8_t* bytes) {
  Write(bytes, _mm256_castsi256_si128(Swapped(_mm256_packus_epi16(__m256i(x), __m256i(x)))));
}
#else
CBOPT_INLINE Pack Root(Pack x) { return Pack{Root(x[0]), Root(x[1]), Root(x[2]), Root(x[3])}; }
CBOPT_INLINE bool HasNan(Pack a, Pack b) {
  const auto found = VectorOf<uint64_t, 2>::Type((a != a) | (b != b));
  return found[0] | found[1];
}
using Both = VectorOf<uint32_t, 2 * kWidth>::Type;
CBOPT_INLINE void Spread(Halves x, Pack* packs) {
  const Both both = __builtin_convertvector(x, Both) << 16;
  std::memcpy(packs, &both, sizeof both);
}
CBOPT_INLINE Halves Tops(const Words* x) {
  Both both;
  std::memcpy(&both, x, sizeof both);
  return __builtin_convertvector(both >> 16, Halves);
}
template <typename Byte>
CBOPT_INLINE Shorts Lengthen(const Byte* x) {
  return __builtin_convertvector(Read<typename VectorOf<Byte, 2 * kWidth>::Type>(x), Shorts);
}
CBOPT_INLINE void Shorten(Shorts x, void* bytes) {
  Write(bytes, __builtin_convertvector(x, VectorOf<int8_t, 2 * kWidth>::Type));
}
#endif

CBOPT_INLINE uint16_t LeastOf(Halves x) {
  VectorOf<uint16_t, 8>::Type parts[kWidth / 4];
  std::memcpy(parts, &x, sizeof x);
  auto least = parts[0];
  CBOPT_UNROLLED
  for (const auto& part : parts) least = Least(least, part);
#if defined(__AVX2__)
  return _mm_cvtsi128_si32(_mm_minpos_epu16(__m128i(least)));
#else
  uint16_t found = least[0];
  for (int i = 1; i < 8; ++i) found = std::min<uint16_t>(found, least[i]);
  return found;
#endif
}

}  // namespace cbopt::CBOPT_VARIANT
