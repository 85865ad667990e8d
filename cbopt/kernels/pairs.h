// A rule with two narrow moments, widened, stepped and rounded in one loop. Tiles would take a loop
// for each, and in these formats that arithmetic outlasts the traffic. The bits are the same.
//
// Two neighbours in 16 bits are read and written as one word, since shifts and masks cost less than
// moving entries across a vector.
#pragma once

#include "tiles.h"

namespace cbopt::CBOPT_VARIANT {

constexpr int kPairPiece = 2 * kBlock;

CBOPT_INLINE void ReadPair(const float* stored, int64_t pair, float* values) {
  values[0] = stored[2 * pair], values[1] = stored[2 * pair + 1];
}

CBOPT_INLINE void ReadPair(const uint16_t* stored, int64_t pair, float* values) {
  uint32_t word;
  std::memcpy(&word, stored + 2 * pair, sizeof word);
  values[0] = BitCast<float>(word << 16), values[1] = BitCast<float>(word & 0xFFFF0000);
}

// One piece of a tensor that is stored as `Entry`. Codes pass through 16 bits on both ways.
template <typename Entry>
class Pairs {
 public:
  CBOPT_INLINE Pairs(const Tensor& tensor, int64_t begin, Place place, const NoiseLine& line,
                     uint16_t* spare)
      : stored_(static_cast<Entry*>(tensor.data) + begin),
        noise_(line.From(place)),
        slope_(line.Slope()) {
    if constexpr (kIsCoded) {
      entries_ = spare, scales_ = tensor.scales + begin / kBlock;
      Codes<Entry>::ToBFloat16(stored_, scales_, kPairPiece, entries_);
    } else {
      entries_ = stored_;
    }
  }

  CBOPT_INLINE void Read(int64_t pair, float* values) const { ReadPair(entries_, pair, values); }

  CBOPT_INLINE void Write(int64_t pair, const float* values) const {
    if constexpr (std::is_same_v<Entry, float>) {
      entries_[2 * pair] = values[0], entries_[2 * pair + 1] = values[1];
    } else {
      const uint32_t noise = noise_.start + 2 * noise_.rises[pair];
      const uint32_t word =
          Rounded(values[0], noise) >> 16 | (Rounded(values[1], noise + slope_) & 0xFFFF0000);
      std::memcpy(entries_ + 2 * pair, &word, sizeof word);
    }
  }

  CBOPT_INLINE void Close() const {
    if constexpr (kIsCoded) Codes<Entry>::FromLevels(entries_, kPairPiece, stored_, scales_);
  }

 private:
  static constexpr bool kIsCoded = sizeof(Entry) == 1;

  static CBOPT_INLINE uint32_t Rounded(float value, uint32_t noise) {
    if constexpr (kIsCoded) return Codes<Entry>::Level(value, noise);
    return Raised(value, noise >> 16);
  }

  Entry* stored_;
  std::conditional_t<kIsCoded, uint16_t, Entry>* entries_;
  int16_t* scales_ = nullptr;
  Noise noise_;
  uint32_t slope_;
};

template <typename Weight, typename First, typename Second, typename Rule>
void StepPairs(const Call& call, const Rule rule, int64_t begin, int64_t end) {
  Prefetcher<kPairPiece> prefetcher;
  for (const Tensor& x : {call.grad, call.param, call.slots[0], call.slots[1]}) prefetcher.Follow(x);
  NoiseLine lines[3];
  for (int stream = 0; stream < 3; ++stream) lines[stream].Draw(call, stream);
  alignas(64) uint16_t spares[2][kPairPiece];
  const float scale = call.scale;
  const int32_t kept = std::is_same_v<Weight, float> && call.is_additive ? 0 : -1;
  for (; begin < end; begin += kPairPiece) {
    prefetcher.Beyond(begin);
    const Place place = PlaceOf(call, begin);
    const Weight* grads = static_cast<const Weight*>(call.grad.data) + begin;
    const Weight* params = static_cast<const Weight*>(call.param.data) + begin;
    const Pairs<Weight> results(call.result, begin, place, lines[0], nullptr);
    const Pairs<First> firsts(call.slots[0], begin, place, lines[1], spares[0]);
    const Pairs<Second> seconds(call.slots[1], begin, place, lines[2], spares[1]);
    CBOPT_ROLLED
    for (int pair = 0; pair < kPairPiece / 2; ++pair) {
      float param[2], grad[2], first[2], second[2];
      ReadPair(grads, pair, grad), grad[0] *= scale, grad[1] *= scale;
      ReadPair(params, pair, param), firsts.Read(pair, first), seconds.Read(pair, second);
      const Tile<float> both{begin + 2 * pair, 2, param, grad, {first, second}, param, kept};
      rule.Step(both, 0), rule.Step(both, 1);
      results.Write(pair, param), firsts.Write(pair, first), seconds.Write(pair, second);
    }
    firsts.Close(), seconds.Close();
  }
}

// Steps the leaf and returns true, if its size and formats are among those that this file is for.
template <typename Rule>
bool TryInPairs(const Call& call, const Rule& rule) {
  const Format first = call.slots[0].format, second = call.slots[1].format;
  const bool are_halves = first == Format::kBFloat16 && second == Format::kBFloat16;
  const bool are_codes = first == Format::kSignedCodes && second == Format::kSquareCodes;
  if (!(are_halves || are_codes) || !call.is_stochastic || call.anchor.size > 0 ||
      call.param.format != call.grad.format || call.param.format != call.result.format ||
      (call.is_additive && call.result.format == Format::kBFloat16) ||
      call.run % kPairPiece != 0 || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__) {
    return false;
  }
  const auto step = call.param.format == Format::kBFloat16
                        ? (are_codes ? StepPairs<uint16_t, int8_t, uint8_t, Rule>
                                     : StepPairs<uint16_t, uint16_t, uint16_t, Rule>)
                        : (are_codes ? StepPairs<float, int8_t, uint8_t, Rule>
                                     : StepPairs<float, uint16_t, uint16_t, Rule>);
  InParts(call.pool, call.param.size, kChunk, [&](int64_t begin, int64_t end) {
    step(call, rule, begin, end);
    return Sums{};
  });
  return true;
}

}  // namespace cbopt::CBOPT_VARIANT
