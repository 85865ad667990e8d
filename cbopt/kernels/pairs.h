// A rule with two narrow moments, widened, stepped and rounded in one loop, a pair of packs at a
// time. Tiles would take a loop for each, and in these formats that arithmetic outlasts the
// traffic. The bits are those of formats.h.
#pragma once

#include "packs.h"
#include "tiles.h"

namespace cbopt::CBOPT_VARIANT {

constexpr int kPair = 2 * kWidth;

// Asks for the entries that come a while later. The processor's own prefetching asks too late.
template <typename Entry>
CBOPT_INLINE void AskAhead(const Entry* entries, int within_block) {
  for (size_t byte = 0; byte < kPair * sizeof(Entry); byte += 64) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(entries) + kTile * sizeof(Entry) + byte;
    if (within_block * sizeof(Entry) % 64 == 0) __builtin_prefetch(reinterpret_cast<void*>(ahead));
  }
}

// One block of a tensor that is stored as `Entry`. Codes are written once all its values are known.
template <typename Entry>
class Pairs {
 public:
  CBOPT_INLINE Pairs(const Tensor& tensor, int64_t begin)
      : stored_(static_cast<Entry*>(tensor.data) + begin) {
    if constexpr (kIsCoded) scale_ = tensor.scales + begin / kBlock, offset_ = Offset(*scale_);
  }

  CBOPT_INLINE void Load(int i, Pack* values) const {
    AskAhead(stored_ + i, i);
    if constexpr (kIsCoded) {
      Spread(Decoded(Lengthen(stored_ + i)), values);
    } else if constexpr (kIsHalf) {
      Spread(Read<Halves>(stored_ + i), values);
    } else {
      values[0] = Read<Pack>(stored_ + i), values[1] = Read<Pack>(stored_ + i + kWidth);
    }
  }

  // Must precede `Store` if there is a NaN, or else the noise could carry into its sign.
  CBOPT_INLINE void Tame(Pack* values) const {
    CBOPT_UNROLLED
    for (int k = 0; k < 2; ++k) {
      const Words usual = (Words(values[k]) & (kIsCoded ? 0x80000000 : 0)) | 0x7FC00000;
      values[k] = values[k] != values[k] ? Pack(usual) : values[k];
    }
  }

  CBOPT_INLINE void Store(int i, const Pack* values, Noise noise) {
    if constexpr (kIsCoded || kIsHalf) {
      const auto raised = [&](int k) CBOPT_INLINE_LAMBDA {
        const Words own = noise.start + Read<Words>(noise.rises + i + k * kWidth);
        return Words(values[k]) + (own >> (kIsCoded ? 12 : 16));
      };
      const Words both[] = {raised(0), raised(1)};
      kIsCoded ? void(tops_[i / kPair] = Tops(both)) : Write(stored_ + i, Tops(both));
    } else {
      Write(stored_ + i, values[0]), Write(stored_ + i + kWidth, values[1]);
    }
  }

  CBOPT_INLINE void Close() const {
    if constexpr (kIsCoded) {
      constexpr uint16_t kFinite = Code::kInfinite - 1;
      Halves gap = Halves{} + kFinite;
      CBOPT_UNROLLED
      for (Halves top : tops_) gap = Least<Halves>(gap, kFinite - Halves(Level(top)));
      const Shorts offset = Offset(*scale_ = kFinite - LeastOf(gap));
      CBOPT_UNROLLED
      for (int i = 0; i < kBlock; i += kPair)
        Shorten(Encoded(tops_[i / kPair], offset), stored_ + i);
    }
  }

 private:
  static constexpr bool kIsCoded = sizeof(Entry) == 1, kIsHalf = sizeof(Entry) == 2;
  using Code = Codes<std::conditional_t<kIsCoded, Entry, int8_t>>;

  static CBOPT_INLINE Shorts All(int x) { return Shorts{} + static_cast<int16_t>(x); }
  static CBOPT_INLINE Shorts Offset(int16_t scale) { return All(scale - Code::kLargest); }
  static CBOPT_INLINE Shorts Level(Halves top) { return Shorts((top & 0x7FFF) >> 4); }

  CBOPT_INLINE Halves Decoded(Shorts code) const {
    const Shorts magnitude = Code::kIsSigned ? (code < 0 ? -code : code) : code;
    const Shorts finite = (magnitude + offset_) & ~(magnitude == 0);
    const Halves top = Halves(magnitude > Code::kLargest ? All(Code::kInfinite) : finite) << 4;
    return Code::kIsSigned ? top | (Halves(code) & 0x8000) : top;
  }

  static CBOPT_INLINE Shorts Encoded(Halves top, Shorts offset) {
    const Shorts above = Most(Level(top) - offset, All(Code::kIsSigned ? 0 : 1));
    const Shorts magnitude = Least(above, All(Code::kLargest + 1)) & ~(Level(top) == 0);
    const Shorts sign = Shorts(top) >> 15;
    return Code::kIsSigned ? (magnitude ^ sign) - sign : magnitude;
  }

  Entry* stored_;
  int16_t* scale_;
  Shorts offset_;
  Halves tops_[kBlock / kPair];
};

template <typename Weight, typename First, typename Second, typename Rule>
void StepPairs(const Call call, const Rule rule, int64_t begin, int64_t end) {
  NoiseLine lines[3];
  for (int stream = 0; stream < 3; ++stream) lines[stream].Draw(call, stream);
  const float scale = call.scale;
  const uint32_t kept = call.is_additive ? 0 : -1;
  for (; begin < end; begin += kBlock) {
    const Place place = PlaceOf(call, begin);
    const Noise noises[] = {lines[0].From(place), lines[1].From(place), lines[2].From(place)};
    Pairs<Weight> grads(call.grad, begin), params(call.param, begin), results(call.result, begin);
    Pairs<First> firsts(call.slots[0], begin);
    Pairs<Second> seconds(call.slots[1], begin);
    CBOPT_UNROLLED
    for (int i = 0; i < kBlock; i += kPair) {
      Pack param[2], grad[2], first[2], second[2];
      grads.Load(i, grad), params.Load(i, param), firsts.Load(i, first), seconds.Load(i, second);
      CBOPT_UNROLLED
      for (int k = 0; k < 2; ++k) {
        const Pack descent = rule.Descent(param[k], scale * grad[k], first[k], second[k]);
        param[k] = Pack(Words(param[k]) & kept) - descent;
      }
      // A NaN in a moment shows in the result.
      if (__builtin_expect(HasNan(param[0], param[1]), false)) {
        results.Tame(param), firsts.Tame(first), seconds.Tame(second);
      }
      results.Store(i, param, noises[0]);
      firsts.Store(i, first, noises[1]), seconds.Store(i, second, noises[2]);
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
      call.run % kBlock != 0) {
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
