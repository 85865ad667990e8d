// Loops and sums. Work is cut by size alone, never by the number of threads or the width of a
// vector, so every sum has one order and one result.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "call.h"

// Buffers may coincide, as when one array is passed twice, but never overlap at an offset.
#if defined(__clang__)
#define CBOPT_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#define CBOPT_ROLLED _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#else
#define CBOPT_INDEPENDENT _Pragma("GCC ivdep")
#define CBOPT_ROLLED _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#endif
#define CBOPT_INLINE inline __attribute__((always_inline))

namespace cbopt::CBOPT_VARIANT {

// Entries in one task: enough to hide its cost, few enough to share a mid-sized leaf.
constexpr int64_t kChunk = 1 << 15;

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls entry(i) below `size`. Taken by value: no store can then alias what it captured.
template <typename Entry>
CBOPT_INLINE void Loop(int64_t size, Entry entry) {
  CBOPT_INDEPENDENT
  for (int64_t i = 0; i < size; ++i) entry(i);
}

constexpr int kLanes = 32;

// Calls entry(i) below `size`, and before(i) ahead of each whole set of lanes.
template <typename Before, typename Entry>
CBOPT_INLINE void InLanes(int64_t size, Before before, Entry entry) {
  int64_t begin = 0;
  for (; begin + kLanes <= size; begin += kLanes) {
    before(begin);
    CBOPT_ROLLED
    for (int lane = 0; lane < kLanes; ++lane) entry(begin + lane);
  }
  for (int lane = 0; begin + lane < size; ++lane) entry(begin + lane);
}

// A running sum. Separate lanes let it vectorise without reordering.
template <typename T>
class Lanes {
 public:
  // Adds term(i) for each i below `size`.
  template <typename Term>
  CBOPT_INLINE void Add(int64_t size, Term term) {
    Add(size, [](int64_t) {}, term);
  }

  template <typename Before, typename Term>
  CBOPT_INLINE void Add(int64_t size, Before before, Term term) {
    T lanes[kLanes];
    std::memcpy(lanes, lanes_, sizeof lanes);
    int64_t begin = 0;
    for (; begin + kLanes <= size; begin += kLanes) {
      before(begin);
      CBOPT_ROLLED
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(begin + lane);
    }
    std::memcpy(lanes_, lanes, sizeof lanes);
    for (int lane = 0; begin + lane < size; ++lane) lanes_[lane] += term(begin + lane);
  }

  double Total() const {
    T half[kLanes / 2];
    for (int lane = 0; lane < kLanes / 2; ++lane)
      half[lane] = lanes_[lane] + lanes_[lane + kLanes / 2];
    double total = 0;
    for (int lane = 0; lane < kLanes / 4; ++lane) total += half[lane] + half[lane + kLanes / 4];
    return total;
  }

 private:
  T lanes_[kLanes] = {};
};

// Adds up part(begin, end) over [0, size), cut into ranges of `grain`, in parallel. A second pass
// goes backwards, to start with what the first has left in the cache.
template <typename Part>
Sums InParts(void* pool, int64_t size, int64_t grain, Part part, bool is_backwards = false) {
  std::vector<Sums> parts(CeilDiv(size, grain));
  const auto task = [&](int64_t turn) {
    const int64_t index = is_backwards ? parts.size() - 1 - turn : turn;
    parts[index] = part(index * grain, std::min(size, (index + 1) * grain));
  };
  RunTasks(pool, parts.size(), &task, [](const void* erased, int64_t turn) {
    (*static_cast<decltype(&task)>(erased))(turn);
  });
  Sums total;
  for (const Sums& sums : parts) {
    total.param += sums.param, total.update += sums.update;
  }
  return total;
}

template <typename T>
CBOPT_INLINE T Square(T x) {
  return x * x;
}

// x + scale * y, where a scale of zero ignores y even if that is infinite.
template <typename T, typename Scale>
CBOPT_INLINE T AddScaled(T x, Scale scale, T y) {
  return scale == 0 ? x : x + scale * y;
}

// As jnp.maximum: NaN if either is.
template <typename T>
CBOPT_INLINE T Maximum(T a, T b) {
  return ((a > b) | (a != a)) ? a : b;
}

}  // namespace cbopt::CBOPT_VARIANT
