// `step` of cbopt/optimizers/lifelong/rule.py, with the same names. The matrix stays as it is
// stored, with its inputs down the rows or across them. Only the last pass touches the weights.
#include <cmath>
#include <limits>
#include <numeric>

#include "thin.h"

namespace cbopt::CBOPT_VARIANT {
namespace {

constexpr float kTiny = 1e-30f;

float Sum(const float* x, int64_t size) {
  Pack sum = {};
  Packs(0, size, [&](int64_t i, Part part) CBOPT_INLINE_LAMBDA { sum += part.Load(x + i); });
  return Total(sum);
}

void AddScaledTo(float* to, float scale, const float* x, int64_t size) {
  Loop(size, [=](int64_t i) { to[i] += scale * x[i]; });
}

void Multiply(float* x, float scale, int64_t size) {
  Loop(size, [=](int64_t i) { x[i] *= scale; });
}

// K is the most directions. Those beyond the tensor's own are zero.
template <int K>
class Step {
 public:
  explicit Step(const LifelongCall& call)
      : call_(call), c_(call.c), is_turned_(call.has_outputs_first), rank_(call.rank),
        inputs_(is_turned_ ? call.columns : call.rows),
        outputs_(is_turned_ ? call.rows : call.columns),
        grad_{call.grad, call.rows, call.columns, call.now.gain}, basis_(K, inputs_),
        top_(0, 0), by_row_(1, inputs_), by_column_(1, outputs_) {}

  void Run() {
    if (*call_.age < std::numeric_limits<int32_t>::max()) ++*call_.age;
    for (int k = 0; k < rank_; ++k) std::copy_n(call_.basis + k * inputs_, inputs_, basis_[k]);
    if (call_.now.renews > 0) Renew();
    top_ = Product<K>(call_.pool, grad_, basis_, is_turned_);
    Thin rows(1, inputs_), columns(1, outputs_);
    Measure(rows, columns);
    const float size = Weigh(rows[0], columns[0]);
    Learn(Move(-call_.now.factor / std::max(std::sqrt(size) / c_.largest, 1.0f)));
  }

 private:
  // The sums that the last pass takes.
  enum { kAlongTrail, kRestAlongTrail, kAlongWeights, kSumCount };

  void Mean(float memory, float* old, const float* fresh, int64_t size) const {
    const float weight = std::max(1 / memory, c_.youth / (*call_.age + c_.youth - 1));
    Loop(size, [=](int64_t i) { old[i] += weight * (fresh[i] - old[i]); });
  }

  // Gram-Schmidt is done twice, since the aims can be nearly parallel.
  void Renew() {
    Thin aim(K, inputs_), pull(K, inputs_), lead(K, outputs_);
    float strength[K + 1] = {};
    for (int k = 0; k < rank_; ++k) {
      const float* own = call_.pull + k * inputs_;
      AddScaledTo(aim[k], 1 / std::sqrt(Dot(own, own, inputs_) + kTiny), own, inputs_);
      AddScaledTo(aim[k], c_.faint, basis_[k], inputs_);
      for (int turn = 0; turn < 2 * k; ++turn) {
        AddScaledTo(aim[k], -Dot(aim[k], aim[turn % k], inputs_), aim[turn % k], inputs_);
      }
      Multiply(aim[k], 1 / std::sqrt(Dot(aim[k], aim[k], inputs_) + kTiny), inputs_);
      for (int old = 0; old < rank_; ++old) {
        const float turn = Dot(aim[k], basis_[old], inputs_);
        AddScaledTo(pull[k], turn, call_.pull + old * inputs_, inputs_);
        AddScaledTo(lead[k], turn, call_.lead + old * outputs_, outputs_);
        strength[k] += turn * turn * call_.strength[old];
      }
    }
    basis_ = std::move(aim);
    for (int k = 0; k < rank_; ++k) {
      std::copy_n(basis_[k], inputs_, call_.basis + k * inputs_);
      std::copy_n(pull[k], inputs_, call_.pull + k * inputs_);
      std::copy_n(lead[k], outputs_, call_.lead + k * outputs_);
      call_.strength[k] = strength[k];
    }
  }

  // The mean squares of the rest by input, and of the gradient by output, and their running means.
  void Measure(Thin& rows, Thin& columns) {
    const Thin &down = is_turned_ ? top_ : basis_, &across = is_turned_ ? basis_ : top_;
    float* by_row = (is_turned_ ? columns : rows)[0];
    Thin pull(K, inputs_);
    const auto visit = [&, grad = grad_, is_turned = is_turned_](Block block, Thin& sums) {
      float* by_column = sums[sums.Count() - 1];
      for (int64_t row = block.top; row < block.bottom; ++row) {
        const LowRankRow<K> strong(down, across, row);
        Pack own = {};
        Packs(block.left, block.right, [&](int64_t column, Part part) CBOPT_INLINE_LAMBDA {
          const Pack whole = grad.At(row, column, part), rest = whole - strong.At(column);
          own += Square(is_turned ? whole : rest);
          AddTo(by_column + column, Square(is_turned ? rest : whole));
        });
        by_row[row] += Total(own);
      }
      if constexpr (K > 0) {
        is_turned ? AddDown<K>(grad, top_, block, sums) : AddAcross<K>(grad, top_, block, pull);
      }
    };
    const int count = is_turned_ ? K + 1 : 1;
    Thin sums = OverBlocks(call_.pool, call_.rows, call_.columns, count, call_.columns, visit);
    std::copy_n(sums[count - 1], call_.columns, (is_turned_ ? rows : columns)[0]);
    if (is_turned_) pull = std::move(sums);
    Multiply(rows[0], 1.0f / outputs_, inputs_);
    Multiply(columns[0], 1.0f / inputs_, outputs_);
    Mean(c_.short_memory, call_.input_energy, rows[0], inputs_);
    Mean(c_.short_memory, call_.output_energy, columns[0], outputs_);
    for (int k = 0; k < rank_; ++k) {
      Mean(c_.short_memory, call_.pull + k * inputs_, pull[k], inputs_);
      tops_[k] = Dot(top_[k], top_[k], outputs_) / outputs_;
    }
    Mean(c_.short_memory, call_.strength, tops_, rank_);
  }

  float Rate(int k) const { return std::exp(call_.now.log_rate + call_.log_rates[k]); }

  // Sets what each row, direction and column is multiplied by. Returns the step's mean square.
  float Weigh(float* rows, float* columns) {
    const float *by_input = call_.input_energy, *by_output = call_.output_energy;
    const float rest = Sum(by_input, inputs_) / inputs_, faint = c_.faint, rate = Rate(0);
    const float floor = faint * (rest + faint * Sum(call_.strength, rank_) / inputs_) + kTiny;
    const float peers = 1 / (Sum(by_output, outputs_) / outputs_ + kTiny);
    const float all_columns = Sum(columns, outputs_) + kTiny;
    float *by_row = by_row_[0], *by_column = by_column_[0];
    Loop(inputs_, [=](int64_t i) {
      by_row[i] = rate / std::sqrt(by_input[i] + floor), rows[i] *= by_row[i];
    });
    Loop(outputs_, [=](int64_t i) {
      by_column[i] = 1 / std::sqrt(by_output[i] * peers + faint), columns[i] *= by_column[i];
    });
    float size = Dot(rows, by_row, inputs_);
    for (int k = 0; k < rank_; ++k) {
      by_top_[k] = Rate(1 + k) / std::sqrt(call_.strength[k] + floor);
      size += by_top_[k] * by_top_[k] * tops_[k];
    }
    return size / inputs_ * Dot(columns, by_column, outputs_) / all_columns;
  }

  // by_top · top - basis · rest, where the rest has its rows scaled and is never written out.
  Thin AlongBasis() const {
    Thin scaled(K, inputs_);
    for (int k = 0; k < rank_; ++k) {
      Loop(inputs_, [to = scaled[k], from = basis_[k], by = by_row_[0]](int64_t i) {
        to[i] = -by[i] * from[i];
      });
    }
    Thin along = Product<K>(call_.pool, grad_, scaled, is_turned_);
    for (int k = 0; k < rank_; ++k) {
      for (int other = 0; other < rank_; ++other) {
        const float share = (other == k ? by_top_[k] : 0) - Dot(scaled[k], basis_[other], inputs_);
        AddScaledTo(along[k], share, top_[other], outputs_);
      }
    }
    return along;
  }

  // Writes the result and the trail, for a step that is `length` times the rule's.
  Thin Move(float length) {
    Thin along = AlongBasis();
    Multiply(by_column_[0], length * *call_.scale * std::exp(*call_.log_growth), outputs_);
    for (int k = 0; k < rank_; ++k) {
      float *to = along[k], *lead = call_.lead + k * outputs_;
      const float *by = by_column_[0], *top = top_[k], own = by_top_[k];
      const float lasting = std::max(1 - Rate(1 + k) / c_.largest, call_.now.lead_kept);
      const float kept = std::min(lasting, call_.now.kept);
      top_slopes_[k] = Dot(top, lead, outputs_);
      Loop(outputs_, [=](int64_t i) {
        to[i] *= by[i], lead[i] = kept * lead[i] + own * top[i] * by[i];
      });
    }
    const float rate = Rate(0);
    float shrink = 0, again = 0;  // The shares of the weights in the update, and in the trail too.
    if (call_.log_decay) {
      const float hold = c_.hold * call_.now.factor * rate, surge = call_.now.surge * rate;
      shrink = length * rate * (std::exp(*call_.log_decay) + hold + surge);
      again = length * rate * (hold - surge);
    }
    return is_turned_ ? Write<true>(along, shrink, again) : Write<false>(along, shrink, again);
  }

  template <bool kIsTurned>
  Thin Write(const Thin& along, float shrink, float again) const {
    const float* by_stored_row = (kIsTurned ? by_column_ : by_row_)[0];
    const float* by_stored_column = (kIsTurned ? by_row_ : by_column_)[0];
    const auto visit = [&, shrink, again, call = call_](Block block, Thin& sums) {
      const float kept = call.now.kept, gain = call.now.gain;
      const float *grad = call.grad, *param = call.param;
      float *trail = call.trail, *result = call.result;
      const bool is_additive = call.is_additive;
      Pack along_trail = {}, rest_along_trail = {}, along_weights = {};
      for (int64_t row = block.top; row < block.bottom; ++row) {
        const LowRankRow<K> strong(kIsTurned ? top_ : basis_, kIsTurned ? basis_ : top_, row);
        const LowRankRow<K> ahead(kIsTurned ? along : basis_, kIsTurned ? basis_ : along, row);
        const float by_row = by_stored_row[row];
        const int64_t start = row * call.columns;
        Packs(block.left, block.right, [&](int64_t column, Part part) CBOPT_INLINE_LAMBDA {
          const int64_t i = start + column;
          AskBelow(grad + i, call.columns), AskBelow(param + i, call.columns);
          AskBelow(trail + i, call.columns);
          const Pack raw = part.Load(grad + i), w = part.Load(param + i), h = part.Load(trail + i);
          const Pack g = gain * raw, by = by_row * Whole(by_stored_column + column);
          const auto moves = raw != 0;
          const auto moving = [moves](Pack x) { return Pack(decltype(moves)(x) & moves); };
          const Pack rest = g - strong.At(column);
          const Pack update = moving(by * rest + (ahead.At(column) + shrink * w));
          along_trail += g * h, rest_along_trail += rest * h, along_weights += g * w;
          part.Store(trail + i, kept * h + update + moving(again * w));
          part.Store(result + i, is_additive ? update : w + update);
        });
      }
      AddTo(sums[kAlongTrail], along_trail), AddTo(sums[kAlongWeights], along_weights);
      AddTo(sums[kRestAlongTrail], rest_along_trail);
    };
    return OverBlocks(call_.pool, call_.rows, call_.columns, kSumCount, kWidth, visit);
  }

  void Learn(const Thin& sums) const {
    const auto total = [&](int sum) { return Total(Whole(sums[sum])); };
    float slopes[K + 2], squares[K + 2];
    *call_.slope = total(kAlongTrail);
    slopes[0] = total(kRestAlongTrail);
    std::copy_n(top_slopes_, rank_, slopes + 1);
    slopes[1 + rank_] = -total(kAlongWeights);
    for (int k = 0; k < 2 + rank_; ++k) squares[k] = slopes[k] * slopes[k];
    Mean(c_.long_memory, call_.spreads, squares, 2 + rank_);

    const float speed = call_.now.speed;
    const float most_for_rest = std::log(c_.largest) - call_.now.log_rate;
    const float most_for_top = most_for_rest + std::log(static_cast<float>(inputs_)) / 2;
    const float most_for_decay = most_for_rest - call_.log_rates[0];
    const auto vote = [&](int k) { return -slopes[k] / std::sqrt(call_.spreads[k] + kTiny); };
    for (int k = 0; k < 1 + rank_; ++k) {
      float& log_rate = call_.log_rates[k];
      const float leak = std::abs(vote(k)) * log_rate * c_.short_memory / c_.long_memory;
      log_rate = std::min(log_rate + speed * (vote(k) - leak), k ? most_for_top : most_for_rest);
    }
    const float slow = std::min(speed, 1 / c_.short_memory);
    *call_.log_growth = std::max(*call_.log_growth - slow * (vote(1 + rank_) + c_.push), 0.0f);
    if (float* log_decay = call_.log_decay) {
      const float least = -std::log(c_.short_memory * c_.long_memory);
      const float smaller = vote(1 + rank_), grown = std::min(*log_decay + speed, most_for_decay);
      const float early = smaller > 0 ? grown : -std::log(c_.short_memory);
      const float later = std::clamp(*log_decay + slow * smaller, least, std::log(c_.largest));
      *log_decay = *log_decay > std::log(1.5f * c_.largest) ? early : later;
    }
  }

  const LifelongCall& call_;
  const LifelongCall::Constants c_;
  const bool is_turned_;
  const int rank_;
  const int64_t inputs_, outputs_;
  const Scaled grad_;
  Thin basis_, top_, by_row_, by_column_;
  float tops_[K + 1] = {}, by_top_[K + 1] = {}, top_slopes_[K + 1] = {};
};

}  // namespace

void Run(const LifelongCall& call) {
  const int64_t size = call.rows * call.columns;
  const auto is_set = [](float x) { return x != 0; };
  if (call.now.gain > 0 && std::any_of(call.grad, call.grad + size, is_set)) {
    return call.rank > 0 ? Step<LifelongCall::kMostRank>(call).Run() : Step<0>(call).Run();
  }
  *call.slope = 0;
  if (call.is_additive) {
    std::fill_n(call.result, size, 0.0f);
  } else if (call.result != call.param) {
    std::copy_n(call.param, size, call.result);
  }
}

}  // namespace cbopt::CBOPT_VARIANT
