// The rules that treat all entries of a leaf alike. Each follows `_update` in the file of its name
// under cbopt/optimizers/, and its fields are that file's `Coefficients`, in order, with zero for
// None and for False. Slots are in alphabetical order.
#pragma once

#include <cmath>

#include "packs.h"
#include "tiles.h"

namespace cbopt::CBOPT_VARIANT {

// One pass that calls rule.Step(tile, i) for each entry.
template <typename T, typename Rule>
void StepEach(const Call& call, const Rule& rule) {
  const auto visit = [&](const Tile<T>& tile, Lanes<T>&, Lanes<T>&) {
    Loop(tile.size, [rule, tile](int64_t i) { rule.Step(tile, i); });
  };
  Pass<T>(call, kGrad | kParam | kSlots | kWrite, visit);
}

template <typename T>
struct Sgd {
  static constexpr int kSlotCount = 1;
  T learning_rate, weight_decay, momentum, gradient_weight, nesterov;

  CBOPT_INLINE void Step(const Tile<T>& x, int64_t i) const {
    const T param = x.param[i], grad = AddScaled(x.grad[i], weight_decay, param);
    const T trace = momentum * x.slots[0][i] + gradient_weight * grad;
    x.slots[0][i] = trace;
    x.Descend(i, learning_rate * (nesterov != 0 ? grad + momentum * trace : trace));
  }
};

template <typename T>
struct AdaGrad {
  static constexpr int kSlotCount = 1;
  T step_size, weight_decay, eps;

  CBOPT_INLINE void Step(const Tile<T>& x, int64_t i) const {
    const T param = x.param[i], grad = AddScaled(x.grad[i], weight_decay, param);
    const T total = x.slots[0][i] + Square(grad);
    x.slots[0][i] = total;
    x.Descend(i, step_size * grad / (std::sqrt(total) + eps));
  }
};

template <typename T, bool kAmsgrad>
struct Adam {
  static constexpr int kSlotCount = 2 + kAmsgrad;
  T b1, one_minus_b1, b2, one_minus_b2, step_size, eps, coupled_decay, shrinkage, cautious;

  CBOPT_INLINE void Step(const Tile<T>& x, int64_t i) const {
    const T param = x.param[i], grad = AddScaled(x.grad[i], coupled_decay, param);
    const T mu = b1 * x.slots[0][i] + one_minus_b1 * grad;
    T nu = b2 * x.slots[1][i] + one_minus_b2 * Square(grad);
    x.slots[0][i] = mu;
    x.slots[1][i] = nu;
    if constexpr (kAmsgrad) x.slots[2][i] = nu = Maximum(x.slots[2][i], nu);
    const T if_opposed = cautious != 0 ? 0 : param;
    const T decayed = (param >= 0) == (mu >= 0) ? param : if_opposed;
    x.Descend(i, AddScaled(step_size * mu / (std::sqrt(nu) + eps), shrinkage, decayed));
  }

  // The same for a pack of entries. An option costs one branch here, and not a selection.
  CBOPT_INLINE Pack Descent(Pack param, Pack grad, Pack& mu, Pack& nu) const {
    const bool has_options = __builtin_expect((coupled_decay != 0) | (cautious != 0), false);
    if (has_options) grad = AddScaled(grad, coupled_decay, param);
    mu = b1 * mu + one_minus_b1 * grad;
    nu = b2 * nu + one_minus_b2 * Square(grad);
    if (has_options && cautious != 0) param = (param >= 0) == (mu >= 0) ? param : Pack{};
    const Pack decayed = Pack(Words(param) & (shrinkage == 0 ? 0u : ~0u));
    return step_size * mu / (Root(nu) + eps) + shrinkage * decayed;
  }
};

template <typename T>
struct Adan {
  static constexpr int kSlotCount = 4;
  T b1, one_minus_b1, b2, one_minus_b2, b3, one_minus_b3, is_first, mu_weight, diff_weight, eps,
      shrinkage;

  CBOPT_INLINE void Step(const Tile<T>& x, int64_t i) const {
    const T param = x.param[i], grad = x.grad[i], change = grad - x.slots[3][i];
    const T diff = is_first != 0 ? 0 : change;
    const T mu = b1 * x.slots[0][i] + one_minus_b1 * grad;
    const T mu_diff = b2 * x.slots[1][i] + one_minus_b2 * diff;
    const T nu = b3 * x.slots[2][i] + one_minus_b3 * Square(grad + b2 * diff);
    x.slots[0][i] = mu;
    x.slots[1][i] = mu_diff;
    x.slots[2][i] = nu;
    x.slots[3][i] = grad;
    const T descent = (mu_weight * mu + diff_weight * mu_diff) / (std::sqrt(nu) + eps);
    x.Descend(i, AddScaled(descent, shrinkage, param));
  }
};

template <typename T, bool kCentered, bool kMomentum>
struct RmsProp {
  static constexpr int kSlotCount = 1 + kCentered + kMomentum;
  T learning_rate, weight_decay, decay, one_minus_decay, eps, momentum;

  CBOPT_INLINE void Step(const Tile<T>& x, int64_t i) const {
    const T param = x.param[i], grad = AddScaled(x.grad[i], weight_decay, param);
    T variance = decay * x.slots[kCentered][i] + one_minus_decay * Square(grad);
    x.slots[kCentered][i] = variance;
    if constexpr (kCentered) {
      const T mu = decay * x.slots[0][i] + one_minus_decay * grad;
      x.slots[0][i] = mu;
      variance = Maximum<T>(variance - Square(mu), 0);
    }
    T direction = grad / (std::sqrt(variance) + eps);
    if constexpr (kMomentum) {
      x.slots[1 + kCentered][i] = direction += momentum * x.slots[1 + kCentered][i];
    }
    x.Descend(i, learning_rate * direction);
  }
};

template <typename T>
struct Lion {
  static constexpr int kSlotCount = 1;
  T b1, one_minus_b1, b2, one_minus_b2, learning_rate, weight_decay;

  CBOPT_INLINE void Step(const Tile<T>& x, int64_t i) const {
    const T param = x.param[i], grad = x.grad[i], mu = x.slots[0][i];
    const T blend = b1 * mu + one_minus_b1 * grad;
    const T sign = blend > 0 ? 1 : blend < 0 ? -1 : blend;  // Zero and NaN stay.
    x.slots[0][i] = b2 * mu + one_minus_b2 * grad;
    x.Descend(i, learning_rate * AddScaled(sign, weight_decay, param));
  }
};

// The trust ratio needs the whole direction first. A second pass forms it again, which costs less
// than writing it down.
template <typename T>
struct Lamb {
  T b1, one_minus_b1, b2, one_minus_b2, correction, eps, weight_decay, learning_rate,
      use_trust_ratio;

  // The direction, with the moments moved on first, and written back, as the flags say.
  template <bool kAdvances, bool kWrites>
  CBOPT_INLINE T Direction(const Tile<T>& x, int64_t i) const {
    T mu = x.slots[0][i], nu = x.slots[1][i];
    if constexpr (kAdvances) {
      mu = b1 * mu + one_minus_b1 * x.grad[i];
      nu = b2 * nu + one_minus_b2 * Square(x.grad[i]);
    }
    if constexpr (kWrites) x.slots[0][i] = mu, x.slots[1][i] = nu;
    return AddScaled(correction * mu / (std::sqrt(nu) + eps), weight_decay, x.param[i]);
  }

  // Moments that get rounded must wait for the second pass, which needs them as they were.
  template <bool kWaits>
  void Run(const Call& call) const {
    const auto measure = [this](const Tile<T>& x, Lanes<T>& param, Lanes<T>& update) {
      update.Add(x.size, [c = *this, x](int64_t i) {
        return Square(c.template Direction<true, !kWaits>(x, i));
      });
      param.Add(x.size, [x](int64_t i) { return Square(x.param[i]); });
    };
    const Sums sums = Pass<T>(call, kGrad | kParam | kSlots, measure);
    const T param_norm = std::sqrt(sums.param), update_norm = std::sqrt(sums.update);
    const bool has_ratio = use_trust_ratio != 0 && param_norm > 0 && update_norm > 0;
    const T size = has_ratio ? learning_rate * (param_norm / update_norm) : learning_rate;
    const auto step = [this, size](const Tile<T>& x, Lanes<T>&, Lanes<T>&) {
      Loop(x.size, [c = *this, x, size](int64_t i) {
        x.Descend(i, size * c.template Direction<kWaits, kWaits>(x, i));
      });
    };
    Pass<T>(call, (kWaits ? kGrad : 0) | kParam | kSlots | kWrite, step, true);
  }
};

}  // namespace cbopt::CBOPT_VARIANT
