// The processor's own prefetching can leave a third of the memory's speed unused. Asking for a
// little between pieces of arithmetic keeps both busy.
#pragma once

#include "formats.h"

namespace cbopt::CBOPT_VARIANT {

inline int BytesOfEntry(const Tensor& tensor) {
  const int wide = tensor.format == Format::kFloat64 ? 8 : 4;
  return tensor.scales ? 1 : tensor.format == Format::kBFloat16 ? 2 : wide;
}

// For the lightest arithmetic, which asks from inside its loop, for one set of lanes at a time.
class Ahead {
 public:
  Ahead(const Tensor& tensor, int64_t begin)
      : width_(BytesOfEntry(tensor)),
        first_(reinterpret_cast<uintptr_t>(tensor.data) + (begin + 2 * kTile) * width_) {}

  CBOPT_INLINE void operator()(int64_t i) const {
    __builtin_prefetch(reinterpret_cast<void*>(first_ + i * width_));
    __builtin_prefetch(reinterpret_cast<void*>(first_ + (i + kLanes / 2) * width_));
  }

 private:
  int64_t width_;
  uintptr_t first_;
};

template <int kPiece>
class Prefetcher {
 public:
  void Follow(const Tensor& tensor) {
    streams_[count_++] = {static_cast<const char*>(tensor.data), BytesOfEntry(tensor)};
    size_ = tensor.size;
  }

  // Asks for the piece that lies a tile beyond the one at `begin`.
  CBOPT_INLINE void Beyond(int64_t begin) const {
    if (begin + kTile + kPiece > size_) return;
    for (int index = 0; index < count_; ++index) {
      const auto [bytes, width] = streams_[index];
      const char* ahead = bytes + (begin + kTile) * width;
      for (int left = width; left > 0; --left, ahead += kPiece) {
        for (int line = 0; line < kPiece; line += 64) __builtin_prefetch(ahead + line);
      }
    }
  }

 private:
  struct Stream {
    const char* bytes;
    int width;
  };

  Stream streams_[3 + kMostSlots];
  int count_ = 0;
  int64_t size_ = 0;
};

}  // namespace cbopt::CBOPT_VARIANT
