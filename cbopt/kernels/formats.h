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

// Noise from some entry on, for at most a tile.
struct Noise {
  const uint32_t* rises;
  uint32_t start;

  CBOPT_INLINE uint32_t operator[](int64_t i) const { return start + rises[i]; }
};

// Where an entry stands in the whole leaf, and how many follow it there without a gap.
struct Place {
  uint32_t index;
  int64_t unbroken;
};

CBOPT_INLINE Place PlaceOf(const Call& call, int64_t entry) {
  const int64_t run = entry < call.run ? 0 : entry / call.run, along = entry - run * call.run;
  return {call.places[run] + static_cast<uint32_t>(along), call.run - along};
}

// The noise of entry i is the top of slope * i + offset. A table costs less than a product.
class NoiseLine {
 public:
  // Stream 0 is the parameter's, and the slots' follow.
  void Draw(const Call& call, uint32_t stream) {
    const uint32_t seed = Scramble(Scramble(call.count) + call.salt) + 2 * stream;
    const uint32_t slope = Scramble(seed) | 1;
    offset_ = Scramble(seed + 1);
    for (uint32_t i = 0; i < kTile; ++i) rises_[i] = slope * i;
  }

  uint32_t Slope() const { return rises_[1]; }
  Noise From(Place place) const { return {rises_, offset_ + Slope() * place.index}; }

 private:
  alignas(64) uint32_t rises_[kTile];
  uint32_t offset_;
};

inline void WidenBFloat16(const uint16_t* stored, int64_t size, float* values) {
  Loop(size, [=](int64_t i) { values[i] = BitCast<float>(uint32_t{stored[i]} << 16); });
}

// The upper half is the bfloat16. Adding to a NaN's bits could carry into its sign.
CBOPT_INLINE uint32_t Raised(float value, uint32_t addend) {
  return value != value ? 0x7FC00000 : BitCast<uint32_t>(value) + addend;
}

// To nearest, with ties to even.
inline void RoundBFloat16(const float* values, int64_t size, uint16_t* stored) {
  Loop(size, [=](int64_t i) {
    stored[i] = Raised(values[i], 0x7FFF + (BitCast<uint32_t>(values[i]) >> 16 & 1)) >> 16;
  });
}

inline void RoundBFloat16(const float* values, int64_t size, Noise noise, uint16_t* stored) {
  Loop(size, [=](int64_t i) { stored[i] = Raised(values[i], noise[i] >> 16) >> 16; });
}

// A level is a magnitude's exponent and three more bits. `Code` is int8_t or, for squares, uint8_t.
template <typename Code>
struct Codes {
  static constexpr bool kIsSigned = std::is_signed_v<Code>;
  static constexpr int16_t kLargest = kIsSigned ? 126 : 254, kInfinite = 255 << 3;

  static void Widen(const Code* codes, const int16_t* scales, int64_t size, float* values) {
    alignas(64) uint16_t halves[kTile];
    ToBFloat16(codes, scales, size, halves);
    WidenBFloat16(halves, size, values);
  }

  static void Round(const float* values, int64_t size, Noise noise, Code* codes, int16_t* scales) {
    alignas(64) uint16_t levels[kTile];
    Loop(size, [=, levels = +levels](int64_t i) { levels[i] = Level(values[i], noise[i]) >> 16; });
    FromLevels(levels, size, codes, scales);
  }

  // The upper half is the rounded level, with the sign in its top bit.
  static CBOPT_INLINE uint32_t Level(float value, uint32_t noise) {
    const uint32_t bits = BitCast<uint32_t>(value);
    const uint32_t level = ((bits & 0x7FFFFFFF) + (noise >> 12)) >> 4;
    return kIsSigned ? level | (bits & 0x80000000) : level;
  }

  static CBOPT_INLINE void ToBFloat16(const Code* codes, const int16_t* scales, int64_t size,
                                      uint16_t* halves) {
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
  }

  static CBOPT_INLINE void FromLevels(const uint16_t* levels, int64_t size, Code* codes,
                                      int16_t* scales) {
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
        const bool is_negative = static_cast<int16_t>(levels[start + i]) < 0;
        codes[start + i] = static_cast<Code>(kIsSigned && is_negative ? -magnitude : magnitude);
      }
    }
  }
};

}  // namespace cbopt::CBOPT_VARIANT
