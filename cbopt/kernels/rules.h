// The rules that treat all entries of a leaf alike. Each follows `_update` in the file of its name
// under cbopt/optimizers/, and its fields are that file's `Coefficients`, in order, with zero for
// None and for False.
#pragma once

#include <cmath>

#include "loops.h"

namespace cbopt {

template <typename T>
struct Sgd {
  static constexpr size_t kSlots = 1;
  T learning_rate, weight_decay, momentum, gradient_weight, nesterov;

  template <typename L>
  void Step(xla::ffi::ThreadPool& pool, L leaf) const {
    ForEach(pool, leaf.size, [c = *this, leaf](int64_t i) {
      const T param = leaf.param[i];
      const T grad = AddScaled<T>(leaf.grad[i], c.weight_decay, param);
      const T trace = c.momentum * leaf.slots[0][i] + c.gradient_weight * grad;
      const T direction = c.nesterov != 0 ? grad + c.momentum * trace : trace;
      leaf.slots[0][i] = trace;
      leaf.param[i] = param - c.learning_rate * direction;
    });
  }
};

template <typename T>
struct AdaGrad {
  static constexpr size_t kSlots = 1;
  T step_size, weight_decay, eps;

  template <typename L>
  void Step(xla::ffi::ThreadPool& pool, L leaf) const {
    ForEach(pool, leaf.size, [c = *this, leaf](int64_t i) {
      const T param = leaf.param[i];
      const T grad = AddScaled<T>(leaf.grad[i], c.weight_decay, param);
      const T total = leaf.slots[0][i] + Square(grad);
      leaf.slots[0][i] = total;
      leaf.param[i] = param - c.step_size * grad / (std::sqrt(total) + c.eps);
    });
  }
};

template <typename T, bool kAmsgrad>
struct Adam {
  static constexpr size_t kSlots = 2 + kAmsgrad;
  T b1, one_minus_b1, b2, one_minus_b2, step_size, eps, coupled_decay, shrinkage, cautious;

  template <typename L>
  void Step(xla::ffi::ThreadPool& pool, L leaf) const {
    ForEach(pool, leaf.size, [c = *this, leaf](int64_t i) {
      const T param = leaf.param[i];
      const T grad = AddScaled<T>(leaf.grad[i], c.coupled_decay, param);
      const T mu = c.b1 * leaf.slots[0][i] + c.one_minus_b1 * grad;
      T nu = c.b2 * leaf.slots[1][i] + c.one_minus_b2 * Square(grad);
      leaf.slots[0][i] = mu;
      leaf.slots[1][i] = nu;
      if constexpr (kAmsgrad) leaf.slots[2][i] = nu = Maximum(leaf.slots[2][i], nu);
      const T if_opposed = c.cautious != 0 ? 0 : param;
      const T decayed = (param >= 0) == (mu >= 0) ? param : if_opposed;
      const T descent = c.step_size * mu / (std::sqrt(nu) + c.eps);
      leaf.param[i] = param - AddScaled(descent, c.shrinkage, decayed);
    });
  }
};

template <typename T>
struct Lion {
  static constexpr size_t kSlots = 1;
  T b1, one_minus_b1, b2, one_minus_b2, learning_rate, weight_decay;

  template <typename L>
  void Step(xla::ffi::ThreadPool& pool, L leaf) const {
    ForEach(pool, leaf.size, [c = *this, leaf](int64_t i) {
      const T param = leaf.param[i], grad = leaf.grad[i], mu = leaf.slots[0][i];
      const T blend = c.b1 * mu + c.one_minus_b1 * grad;
      const T sign = blend > 0 ? 1 : blend < 0 ? -1 : blend;  // Zero and NaN stay.
      leaf.slots[0][i] = c.b2 * mu + c.one_minus_b2 * grad;
      leaf.param[i] = param - c.learning_rate * AddScaled(sign, c.weight_decay, param);
    });
  }
};

// The trust ratio needs the whole direction first. A second pass forms it again from the new
// moments, which costs less than writing it down.
template <typename T>
struct Lamb {
  static constexpr size_t kSlots = 2;
  T b1, one_minus_b1, b2, one_minus_b2, correction, eps, weight_decay, learning_rate,
      use_trust_ratio;

  T Direction(T param, T mu, T nu) const {
    return AddScaled(correction * mu / (std::sqrt(nu) + eps), weight_decay, param);
  }

  template <typename L>
  void Step(xla::ffi::ThreadPool& pool, L leaf) const {
    const auto squares = SumParts(pool, leaf.size, kChunk, [&](int64_t begin, int64_t end) {
      const double update = Sum<T>(begin, end, [c = *this, leaf](int64_t i) {
        const T param = leaf.param[i], grad = leaf.grad[i];
        const T mu = c.b1 * leaf.slots[0][i] + c.one_minus_b1 * grad;
        const T nu = c.b2 * leaf.slots[1][i] + c.one_minus_b2 * Square(grad);
        leaf.slots[0][i] = mu;
        leaf.slots[1][i] = nu;
        return Square(c.Direction(param, mu, nu));
      });
      const auto param = [leaf](int64_t i) { return Square<T>(leaf.param[i]); };
      return Squares{Sum<T>(begin, end, param), update};
    });
    const T param_norm = std::sqrt(squares.param), update_norm = std::sqrt(squares.update);
    const bool has_ratio = use_trust_ratio != 0 && param_norm > 0 && update_norm > 0;
    const T size = has_ratio ? learning_rate * (param_norm / update_norm) : learning_rate;
    ForEach(pool, leaf.size, [c = *this, leaf, size](int64_t i) {
      const T param = leaf.param[i];
      leaf.param[i] = param - size * c.Direction(param, leaf.slots[0][i], leaf.slots[1][i]);
    });
  }
};

}  // namespace cbopt
