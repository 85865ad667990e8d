// The processor's own prefetching can leave a third of the memory's speed unused. Asking for a
// little between pieces of arithmetic keeps both busy. Light arithmetic needs larger pieces.
#pragma once

#include "formats.h"

namespace cbopt::CBOPT_VARIANT {

template <int kPiece>
class Prefetcher {
 public:
  void Follow(const Tensor& tensor) {
    const int wide = tensor.format == Format::kFloat64 ? 8 : 4;
    const int width = tensor.scales ? 1 : tensor.format == Format::kBFloat16 ? 2 : wide;
    streams_[count_++] = {static_cast<const char*>(tensor.data), width};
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
