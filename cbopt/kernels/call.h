// What the entry points hand to the arithmetic, which is compiled once for each instruction set.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace cbopt {

// The last two are the codes of cbopt/_core/blocks.py.
enum class Format { kFloat32, kFloat64, kBFloat16, kSignedCodes, kSquareCodes };

constexpr int kBlock = 64;
constexpr int kMostSlots = 4;

struct Tensor {
  void* data = nullptr;
  int64_t size = 0;
  Format format = Format::kFloat32;
  int16_t* scales = nullptr;  // For codes, one for each block.
};

// One parameter with its gradient and state. Arithmetic is in float64 if the gradient is.
struct Call {
  void* pool;
  std::string_view kernel;
  Tensor coefficients, param, grad, anchor;
  // The new parameter, or the update if `is_additive`. It may lie where `param` or `grad` does.
  Tensor result;
  bool is_additive = false;
  std::array<Tensor, kMostSlots> slots;
  int slot_count = 0;
  // The rule sees scale * grad + pull * (param - anchor).
  double scale = 1, pull = 0;
  bool is_stochastic = false;
  uint32_t count = 0, salt = 0;
  // The parameter's last two axes, or zero if it has fewer.
  int64_t rows = 0, columns = 0;
  // A device's part of a leaf is runs of `run` entries, which start at `places` in the whole.
  const uint32_t* places = nullptr;
  int64_t run = 0;
};

// One matrix of `lifelong`. cbopt/optimizers/lifelong/rule.py explains each name.
struct LifelongCall {
  static constexpr int kMostRank = 8;
  struct Constants {
    float short_memory, long_memory, youth, largest, faint, hold, push;
  };
  struct Now {
    float gain, renews, log_rate, factor, surge, speed, kept, lead_kept;
  };

  void* pool;
  Constants c;
  Now now;
  int64_t rows, columns, rank;
  bool has_outputs_first, is_additive;
  const float *param, *grad;
  float *result, *slope;  // The result may lie where `param` does.
  float *trail, *input_energy, *output_energy;
  int32_t* age;
  float *scale, *log_growth, *log_rates, *spreads;
  float *log_decay, *basis, *pull, *strength, *lead;  // Null where the tensor has none.
};

struct Sums {
  double param = 0, update = 0;  // Squared norms.
};

// Calls run(task, 0), ..., run(task, count - 1) in any order, and returns when all are done.
void RunTasks(void* pool, int64_t count, const void* task, void (*run)(const void*, int64_t));

// Each runs the kernel. The first returns null, or why it does not fit the call.
namespace baseline {
const char* Run(const Call& call, Sums& sums);
void Run(const LifelongCall& call);
}
namespace avx2 {
const char* Run(const Call& call, Sums& sums);
void Run(const LifelongCall& call);
}
namespace avx512 {
const char* Run(const Call& call, Sums& sums);
void Run(const LifelongCall& call);
}

}  // namespace cbopt
