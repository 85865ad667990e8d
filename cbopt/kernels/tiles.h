// Walks over a leaf a tile at a time, so that a rule sees plain arrays of T whatever is stored.
#pragma once

#include "formats.h"
#include "prefetch.h"

namespace cbopt::CBOPT_VARIANT {

template <typename T>
using Bits = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;

// A part of a leaf. `grad` has been scaled and pulled.
template <typename T>
struct Tile {
  int64_t begin, size;
  const T *param, *grad;
  std::array<T*, kMostSlots> slots;
  T* result;
  Bits<T> kept;  // Of the parameter in the result: all, or none in an update.

  // Lowers entry i by `descent`, or writes the update that will.
  CBOPT_INLINE void Descend(int64_t i, T descent) const {
    result[i] = BitCast<T>(BitCast<Bits<T>>(param[i]) & kept) - descent;
  }
};

// What a pass does, as bits. With kUnasked it does its own prefetching, or needs none.
enum Access { kGrad = 1, kParam = 2, kSlots = 4, kWrite = 8, kUnasked = 16 };

template <typename T, int kPiece = 128>
class Tiles {
 public:
  Tiles(const Call& call, int access)
      : call_(call),
        access_(access),
        slot_count_(access & kSlots ? call.slot_count : 0),
        has_anchor_(call.anchor.size > 0 && access & kGrad && call.pull != 0),
        has_param_(access & kParam || has_anchor_) {
    if (call.is_stochastic && access & kWrite) {
      for (int stream = 0; stream <= slot_count_; ++stream) noises_[stream].Draw(call, stream);
    }
    if (access & kUnasked) return;
    if (access & kGrad) prefetcher_.Follow(call.grad);
    if (has_param_) prefetcher_.Follow(call.param);
    if (has_anchor_) prefetcher_.Follow(call.anchor);
    for (int slot = 0; slot < slot_count_; ++slot) prefetcher_.Follow(call.slots[slot]);
  }

  // Calls visit(tile) over [begin, end). Codes need both ends at the edge of a block.
  template <typename Visit>
  CBOPT_INLINE void Walk(int64_t begin, int64_t end, Visit visit) {
    while (begin < end) {
      const Place place = PlaceOf(call_, begin);
      const Tile<T> tile = Load(begin, std::min({int64_t{kTile}, end - begin, place.unbroken}));
      for (int64_t start = 0; start < tile.size; start += kPiece) {
        prefetcher_.Beyond(begin + start);
        visit(Piece(tile, start));
      }
      if (access_ & kWrite) Store(tile, place);
      begin += tile.size;
    }
  }

 private:
  Tile<T> Load(int64_t begin, int64_t size) {
    Tile<T> tile{begin, size, param_, grad_, {slots_[0], slots_[1], slots_[2], slots_[3]},
                 param_, call_.is_additive ? 0 : -1};
    if (access_ & kWrite && call_.result.format != Format::kBFloat16) {
      tile.result = At<T>(call_.result, begin);
    }
    if (access_ & kGrad) tile.grad = Widen(call_.grad, begin, size, grad_);
    if (has_param_) tile.param = Widen(call_.param, begin, size, param_);
    if (has_anchor_) anchors_ = Widen(call_.anchor, begin, size, anchor_);
    for (int slot = 0; slot < slot_count_; ++slot) {
      tile.slots[slot] = Widen(call_.slots[slot], begin, size, slots_[slot]);
    }
    return tile;
  }

  CBOPT_INLINE Tile<T> Piece(Tile<T> x, int64_t start) {
    x.begin += start, x.param += start, x.grad += start, x.result += start;
    x.size = std::min<int64_t>(kPiece, x.size - start);
    for (T*& slot : x.slots) slot += start;
    if (has_anchor_ || (call_.scale != 1 && access_ & kGrad)) {
      x.grad = Adjusted(x.grad, x.param, anchors_ + start, x.size);
    }
    return x;
  }

  const T* Adjusted(const T* grad, const T* param, const T* anchor, int64_t size) {
    const T scale = call_.scale, pull = call_.pull;
    T* adjusted = adjusted_;
    if (has_anchor_) {
      Loop(size, [=](int64_t i) { adjusted[i] = scale * grad[i] + pull * (param[i] - anchor[i]); });
      return adjusted;
    }
    Loop(size, [=](int64_t i) { adjusted[i] = scale * grad[i]; });
    return adjusted;
  }

  // The entries where they are if they are of type T, or else widened into `spare`.
  static CBOPT_INLINE T* Widen(const Tensor& tensor, int64_t begin, int64_t size, T* spare) {
    if constexpr (std::is_same_v<T, float>) {
      if (tensor.format == Format::kBFloat16) {
        WidenBFloat16(At<uint16_t>(tensor, begin), size, spare);
        return spare;
      }
      if (tensor.format == Format::kSignedCodes) {
        Codes<int8_t>::Widen(At<int8_t>(tensor, begin), tensor.scales + begin / kBlock, size,
                             spare);
        return spare;
      }
      if (tensor.format == Format::kSquareCodes) {
        Codes<uint8_t>::Widen(At<uint8_t>(tensor, begin), tensor.scales + begin / kBlock, size,
                              spare);
        return spare;
      }
    }
    return At<T>(tensor, begin);
  }

  template <typename Entry>
  static CBOPT_INLINE Entry* At(const Tensor& tensor, int64_t begin) {
    return static_cast<Entry*>(tensor.data) + begin;
  }

  void Store(const Tile<T>& tile, Place place) const {
    if constexpr (std::is_same_v<T, float>) {
      Round(tile.result, tile, place, noises_[0], call_.result);
      for (int slot = 0; slot < slot_count_; ++slot) {
        Round(tile.slots[slot], tile, place, noises_[slot + 1], call_.slots[slot]);
      }
    }
  }

  CBOPT_INLINE void Round(const float* values, const Tile<T>& tile, Place place,
                          const NoiseLine& noise, const Tensor& tensor) const {
    const int64_t begin = tile.begin, size = tile.size;
    if (tensor.format == Format::kSignedCodes) {
      Codes<int8_t>::Round(values, size, noise.From(place), At<int8_t>(tensor, begin),
                           tensor.scales + begin / kBlock);
    } else if (tensor.format == Format::kSquareCodes) {
      Codes<uint8_t>::Round(values, size, noise.From(place), At<uint8_t>(tensor, begin),
                            tensor.scales + begin / kBlock);
    } else if (tensor.format == Format::kBFloat16 && call_.is_stochastic) {
      RoundBFloat16(values, size, noise.From(place), At<uint16_t>(tensor, begin));
    } else if (tensor.format == Format::kBFloat16) {
      RoundBFloat16(values, size, At<uint16_t>(tensor, begin));
    }
  }

  const Call& call_;
  const int access_, slot_count_;
  const bool has_anchor_, has_param_;
  NoiseLine noises_[1 + kMostSlots];
  Prefetcher<kPiece> prefetcher_;
  alignas(64) T param_[kTile], grad_[kTile], anchor_[kTile], slots_[kMostSlots][kTile];
  alignas(64) T adjusted_[kPiece];
  const T* anchors_ = anchor_;
};

// One pass over the whole leaf, in parallel. visit(tile, param, update) may add to those two sums.
template <typename T, typename Visit>
Sums Pass(const Call& call, int access, Visit visit, bool is_backwards = false) {
  const auto part = [&](int64_t begin, int64_t end) {
    Tiles<T> tiles(call, access);
    Lanes<T> param, update;
    tiles.Walk(begin, end, [&](const Tile<T>& tile) { visit(tile, param, update); });
    return Sums{param.Total(), update.Total()};
  };
  return InParts(call.pool, call.grad.size, kChunk, part, is_backwards);
}

}  // namespace cbopt::CBOPT_VARIANT
