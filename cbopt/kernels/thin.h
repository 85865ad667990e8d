// Passes over a matrix that multiply it with a few vectors. The vectors have the machine's width,
// so the last bits of a sum depend on the instruction set, but never on the number of threads.
#pragma once

#include "packs.h"

namespace cbopt::CBOPT_VARIANT {

// Loads and stores the first `count` entries of a pack. The others are zero.
struct Part {
  int count = kWidth;

  CBOPT_INLINE Pack Load(const float* from) const {
    Pack pack = {};
    if (IsWhole()) return std::memcpy(&pack, from, sizeof pack), pack;
#if defined(__AVX512F__)
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
    return _mm256_maskload_ps(from, Mask());
#else
    return std::memcpy(&pack, from, 4 * count), pack;
#endif
  }

  CBOPT_INLINE void Store(float* to, Pack pack) const {
    if (IsWhole()) return void(std::memcpy(to, &pack, sizeof pack));
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, pack);
#elif defined(__AVX2__)
    _mm256_maskstore_ps(to, Mask(), pack);
#else
    std::memcpy(to, &pack, 4 * count);
#endif
  }

 private:
  CBOPT_INLINE bool IsWhole() const { return __builtin_constant_p(count) && count == kWidth; }
#if defined(__AVX2__)
  CBOPT_INLINE __m256i Mask() const {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  }
#endif
};

CBOPT_INLINE float Total(Pack pack) {
  typedef float Four __attribute__((vector_size(16)));
  Four quarters[kWidth / 4], four = {};
  std::memcpy(quarters, &pack, sizeof pack);
  CBOPT_UNROLLED
  for (const Four& quarter : quarters) four += quarter;
  return (four[0] + four[2]) + (four[1] + four[3]);
}

// Calls pack(column, part) for each pack in [begin, end).
template <typename Each>
CBOPT_INLINE void Packs(int64_t begin, int64_t end, Each pack) {
  for (; begin + kWidth <= end; begin += kWidth) pack(begin, Part{});
  if (begin < end) pack(begin, Part{static_cast<int>(end - begin)});
}

inline float Dot(const float* a, const float* b, int64_t size) {
  Pack sum = {};
  Packs(0, size, [&](int64_t i, Part part) CBOPT_INLINE_LAMBDA {
    sum += part.Load(a + i) * part.Load(b + i);
  });
  return Total(sum);
}

// `count` vectors of zeros. Each has room for whole packs, and starts where one does.
class Thin {
 public:
  Thin(int count, int64_t size)
      : stride_((CeilDiv(size, kWidth) | 1) * kWidth),  // odd, to spread over a cache's sets
        packs_(count * stride_ / kWidth) {}

  float* operator[](int k) { return reinterpret_cast<float*>(packs_.data()) + k * stride_; }
  const float* operator[](int k) const { return const_cast<Thin&>(*this)[k]; }
  int Count() const { return packs_.size() * kWidth / stride_; }
  int64_t Stride() const { return stride_; }

  void Add(const Thin& other) {
    for (size_t i = 0; i < packs_.size(); ++i) packs_[i] += other.packs_[i];
  }

 private:
  int64_t stride_;
  std::vector<Pack> packs_;
};

CBOPT_INLINE Pack Whole(const float* from) { return Part{}.Load(from); }
CBOPT_INLINE void AddTo(float* to, Pack pack) { Part{}.Store(to, Whole(to) + pack); }

// Rows [top, bottom) and columns [left, right). The vectors' share of it stays in the first cache.
struct Block {
  static constexpr int kRows = 8, kColumns = 512;
  int64_t top, bottom, left, right;
};

// Shares a matrix out in ranges of rows, and calls visit(block, sums) all over it. Each range adds
// to its own `count` vectors of `size`, and the result is their total.
template <typename Visit>
Thin OverBlocks(void* pool, int64_t rows, int64_t columns, int count, int64_t size, Visit visit) {
  constexpr int64_t kMostRanges = 16, kLeastRows = 128;
  const int64_t least = std::max({kLeastRows, 2 * kChunk / columns, CeilDiv(rows, kMostRanges)});
  const int64_t ranges = std::max<int64_t>(rows / least & ~1, 1);
  const int64_t grain = CeilDiv(CeilDiv(rows, ranges), Block::kRows) * Block::kRows;
  std::vector<Thin> sums;
  for (int64_t range = 0; range < ranges; ++range) sums.emplace_back(count, size);
  const auto task = [&](int64_t range) {
    const int64_t end = std::min(rows, (range + 1) * grain);
    for (int64_t top = range * grain; top < end; top += Block::kRows) {
      for (int64_t left = 0; left < columns; left += Block::kColumns) {
        const int64_t right = std::min(columns, left + Block::kColumns);
        visit(Block{top, std::min(end, top + Block::kRows), left, right}, sums[range]);
      }
    }
  };
  RunTasks(pool, ranges, &task, [](const void* erased, int64_t range) {
    (*static_cast<decltype(&task)>(erased))(range);
  });
  for (int64_t range = 1; range < ranges; ++range) sums[0].Add(sums[range]);
  return std::move(sums[0]);
}

// Asks for the same place in the next block. The processor's own prefetching loses track of rows.
CBOPT_INLINE void AskBelow(const float* entry, int64_t columns) {
  const uintptr_t below = reinterpret_cast<uintptr_t>(entry) + 4 * Block::kRows * columns;
  __builtin_prefetch(reinterpret_cast<const void*>(below), 0, 2);
}

// A matrix, whose entries are all read times `gain`.
struct Scaled {
  const float* entries;
  int64_t rows, columns;
  float gain;

  CBOPT_INLINE Pack At(int64_t row, int64_t column, Part part) const {
    AskBelow(entries + row * columns + column, columns);
    return gain * part.Load(entries + row * columns + column);
  }
};

// Adds down · x to `sums`. `down` has an entry for each row.
template <int K>
CBOPT_INLINE void AddDown(Scaled x, const Thin& down, Block block, Thin& sums) {
  const float* weights = down[0];
  float* to = sums[0];
  const int64_t apart = down.Stride(), stride = sums.Stride();
  Packs(block.left, block.right, [=](int64_t column, Part part) CBOPT_INLINE_LAMBDA {
    Pack own[K];
    CBOPT_UNROLLED
    for (int k = 0; k < K; ++k) own[k] = Whole(to + k * stride + column);
    for (int64_t row = block.top; row < block.bottom; ++row) {
      const Pack entries = x.At(row, column, part);
      CBOPT_UNROLLED
      for (int k = 0; k < K; ++k) own[k] += weights[k * apart + row] * entries;
    }
    CBOPT_UNROLLED
    for (int k = 0; k < K; ++k) Part{}.Store(to + k * stride + column, own[k]);
  });
}

// Adds across · xᵀ to `sums`. `across` has an entry for each column.
template <int K>
CBOPT_INLINE void AddAcross(Scaled x, const Thin& across, Block block, Thin& sums) {
  const float* weights = across[0];
  const int64_t apart = across.Stride();
  for (int64_t row = block.top; row < block.bottom; ++row) {
    Pack own[K] = {};
    Packs(block.left, block.right, [&](int64_t column, Part part) CBOPT_INLINE_LAMBDA {
      const Pack entries = x.At(row, column, part);
      CBOPT_UNROLLED
      for (int k = 0; k < K; ++k) own[k] += Whole(weights + k * apart + column) * entries;
    });
    CBOPT_UNROLLED
    for (int k = 0; k < K; ++k) sums[k][row] += Total(own[k]);
  }
}

// The product of `x` with K vectors, which run along its rows if `is_across`, or else down them.
template <int K>
Thin Product(void* pool, Scaled x, const Thin& vectors, bool is_across) {
  if constexpr (K == 0) {
    return Thin(0, is_across ? x.rows : x.columns);
  } else if (is_across) {
    Thin sums(K, x.rows);
    OverBlocks(pool, x.rows, x.columns, 0, 0,
               [&](Block block, Thin&) { AddAcross<K>(x, vectors, block, sums); });
    return sums;
  } else {
    return OverBlocks(pool, x.rows, x.columns, K, x.columns,
                      [&](Block block, Thin& sums) { AddDown<K>(x, vectors, block, sums); });
  }
}

// One row of the matrix downᵀ · across.
template <int K>
class LowRankRow {
 public:
  CBOPT_INLINE LowRankRow(const Thin& down, const Thin& across, int64_t row)
      : across_(across[0]), apart_(across.Stride()) {
    CBOPT_UNROLLED
    for (int k = 0; k < K; ++k) down_[k] = down[k][row];
  }

  CBOPT_INLINE Pack At(int64_t column) const {
    Pack halves[2] = {};  // Two short chains of additions, where one would make each wait.
    CBOPT_UNROLLED
    for (int k = 0; k < K; ++k) halves[k % 2] += down_[k] * Whole(across_ + k * apart_ + column);
    return halves[0] + halves[1];
  }

 private:
  const float* across_;
  int64_t apart_;
  float down_[K + 1];
};

}  // namespace cbopt::CBOPT_VARIANT
