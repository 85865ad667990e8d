// Loops and sums over one leaf. Work is cut by size alone, never by the number of threads, so
// every sum has one order and one result.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

#include "parallel.h"

// Buffers may coincide, as when one array is passed twice, but never overlap at an offset.
#if defined(__clang__)
#define CBOPT_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define CBOPT_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace cbopt {

// The upper half of a float.
struct BFloat16 {
  uint16_t bits;

  operator float() const {
    const uint32_t wide = uint32_t{bits} << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return value;
  }

  // Rounds to nearest, ties to even. Rounding a NaN's bits could carry into an infinity.
  void operator=(float value) {
    uint32_t wide;
    std::memcpy(&wide, &value, sizeof wide);
    const uint32_t rounded = wide + 0x7FFF + ((wide >> 16) & 1);
    bits = static_cast<uint16_t>((value != value ? 0x7FC00000 : rounded) >> 16);
  }
};

// One parameter with its gradient and state. T is the type of the state and of all arithmetic.
template <typename Param, typename Grad, typename T>
struct Leaf {
  int64_t size;
  Param* param;
  const Grad* grad;
  std::array<T*, 3> slots;
};

// Entries in one task: enough to hide its cost, few enough to share a mid-sized leaf.
constexpr int64_t kChunk = 1 << 15;

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The sum of term(i) over [begin, end). Separate lanes let it vectorise without reordering.
template <typename T, typename Term>
double Sum(int64_t begin, int64_t end, Term term) {
  constexpr int kLanes = 32;
  T lanes[kLanes] = {};
  for (; begin + kLanes <= end; begin += kLanes) {
    CBOPT_INDEPENDENT
    _Pragma("GCC unroll 1")
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(begin + lane);
  }
  for (int lane = 0; lane < kLanes / 2; ++lane) lanes[lane] += lanes[lane + kLanes / 2];
  for (int lane = 0; lane < kLanes / 4; ++lane) lanes[lane] += lanes[lane + kLanes / 4];
  double total = 0;
  for (int lane = 0; lane < kLanes / 4; ++lane) total += lanes[lane];
  for (; begin < end; ++begin) total += term(begin);
  return total;
}

// Calls entry(i) over [begin, end). Taken by value: no store can then alias what it captured.
template <typename Entry>
void Loop(int64_t begin, int64_t end, Entry entry) {
  CBOPT_INDEPENDENT
  for (int64_t i = begin; i < end; ++i) entry(i);
}

// Calls entry(i) for each i below `size`, in parallel.
template <typename Entry>
void ForEach(xla::ffi::ThreadPool& pool, int64_t size, Entry entry) {
  ParallelFor(pool, CeilDiv(size, kChunk), [&](int64_t chunk) {
    Loop(chunk * kChunk, std::min(size, (chunk + 1) * kChunk), entry);
  });
}

// The squared norms of a parameter and of its update.
struct Squares {
  double param = 0, update = 0;
};

// Adds up part(begin, end) over [0, size), cut into ranges of `grain`, in parallel.
template <typename Part>
Squares SumParts(xla::ffi::ThreadPool& pool, int64_t size, int64_t grain, Part part) {
  std::vector<Squares> parts(CeilDiv(size, grain));
  ParallelFor(pool, parts.size(), [&](int64_t index) {
    parts[index] = part(index * grain, std::min(size, (index + 1) * grain));
  });
  Squares total;
  for (const Squares& squares : parts) {
    total.param += squares.param;
    total.update += squares.update;
  }
  return total;
}

template <typename T>
T Square(T x) {
  return x * x;
}

// x + scale * y, where a scale of zero ignores y even if that is infinite.
template <typename T>
T AddScaled(T x, T scale, T y) {
  return scale == 0 ? x : x + scale * y;
}

// As jnp.maximum: NaN if either is.
template <typename T>
T Maximum(T a, T b) {
  return (a > b) | (a != a) ? a : b;
}

}  // namespace cbopt
