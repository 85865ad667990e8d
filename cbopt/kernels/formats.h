// Between float32 and the narrow formats. These follow rounding.py and blocks.py in cbopt/_core/
// bit for bit.
#pragma once

#include <type_traits>

#include "loops.h"

namespace cbopt::CBOPT_VARIANT {

// Entries that are widened, stepped and rounded at a time. All their copies fit the first cache.
constexpr int kTile = 512;

template <typename To, typename From>
CBOPT_INLINE To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

CBOPT_INLINE uint32_t Scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

// The noise of entry i is the top of slope * i + offset.
struct Noise {
  uint32_t slope, offset;

  Noise From(int64_t begin) const { return {slope, offset + slope * static_cast<uint32_t>(begin)}; }
};

// Stream 0 is the parameter's, and the slots' follow.
inline Noise NoiseOf(const Call& call, uint32_t stream) {
  const uint32_t seed = Scramble(Scramble(call.count) + call.salt) + 2 * stream;
  return {Scramble(seed) | 1, Scramble(seed + 1)};
}

inline void WidenBFloat16(const uint16_t* stored, int64_t size, float* values) {
  Loop(size, [=](int64_t i) { values[i] = BitCast<float>(uint32_t{stored[i]} << 16); });
}

// Adding to a NaN's bits could carry into its sign.
CBOPT_INLINE uint16_t UpperHalf(float value, uint32_t addend) {
  return static_cast<uint16_t>((value != value ? 0x7FC00000 : BitCast<uint32_t>(value) + addend) >> 16);
}

// To nearest, with ties to even.
inline void RoundBFloat16(const float* values, int64_t size, uint16_t* stored) {
  Loop(size, [=](int64_t i) {
    stored[i] = UpperHalf(values[i], 0x7FFF + (BitCast<uint32_t>(values[i]) >> 16 & 1));
  });
}

inline void RoundBFloat16(const float* values, int64_t size, Noise noise, uint16_t* stored) {
  CBOPT_INDEPENDENT
  for (int64_t i = 0; i < size; ++i, noise.offset += noise.slope) {
    stored[i] = UpperHalf(values[i], noise.offset >> 16);
  }
}

// A level is a magnitude's exponent and three more bits. `Code` is int8_t or, for squares, uint8_t.
template <typename Code>
struct Codes {
  static constexpr bool kIsSigned = std::is_signed_v<Code>;
  static constexpr int16_t kLargest = kIsSigned ? 126 : 254, kInfinite = 255 << 3;

  static void Widen(const Code* codes, const int16_t* scales, int64_t size, float* values) {
    alignas(64) uint16_t halves[kTile];
    for (int64_t start = 0; start < size; start += kBlock) {
      const int16_t offset = scales[start / kBlock] - kLargest;
      CBOPT_ROLLED
      for (int i = 0; i < kBlock; ++i) {
        const int16_t code = codes[start + i], magnitude = code < 0 ? -code : code;
        const int16_t finite = magnitude == 0 ? 0 : magnitude + offset;
        const uint16_t level = magnitude > kLargest ? kInfinite : finite;
        halves[start + i] = static_cast<uint16_t>(level << 4 | (code & 0x8000));
      }
    }
    WidenBFloat16(halves, size, values);
  }

  static void Round(const float* values, int64_t size, Noise noise, Code* codes, int16_t* scales) {
    alignas(64) int16_t levels[kTile];  // with the sign in their top bit
    CBOPT_INDEPENDENT
    for (int64_t i = 0; i < size; ++i, noise.offset += noise.slope) {
      const uint32_t bits = BitCast<uint32_t>(values[i]);
      const uint32_t level = ((bits & 0x7FFFFFFF) + (noise.offset >> 12)) >> 20;
      levels[i] = static_cast<int16_t>(kIsSigned ? level | (bits >> 16 & 0x8000) : level);
    }
    for (int64_t start = 0; start < size; start += kBlock) {
      // The least gap below infinity, since x86 has one instruction for an unsigned minimum.
      uint16_t gap = kInfinite - 1;
      CBOPT_ROLLED
      for (int i = 0; i < kBlock; ++i) {
        gap = std::min<uint16_t>(gap, kInfinite - 1 - (levels[start + i] & 0x7FFF));
      }
      scales[start / kBlock] = kInfinite - 1 - gap;
    }
    for (int64_t start = 0; start < size; start += kBlock) {
      const int16_t offset = scales[start / kBlock] - kLargest;
      CBOPT_ROLLED
      for (int i = 0; i < kBlock; ++i) {
        const int16_t level = levels[start + i] & 0x7FFF;
        const int16_t above = std::max<int16_t>(level - offset, kIsSigned ? 0 : 1);
        const int16_t magnitude = level == 0 ? 0 : std::min<int16_t>(above, kLargest + 1);
        codes[start + i] = static_cast<Code>(levels[start + i] < 0 ? -magnitude : magnitude);
      }
    }
  }
};

}  // namespace cbopt::CBOPT_VARIANT
