// Adafactor, after `_update` in cbopt/optimizers/adafactor.py. A first pass moves the second
// moments on and finds the size of the update, and a second takes the step.
#pragma once

#include <cmath>
#include <vector>

#include "tiles.h"

namespace cbopt::CBOPT_VARIANT {

// Its slots are of type T: nu for a vector, and nu_col and nu_row for a stack of matrices.
template <typename T>
struct Adafactor {
  T old_weight, new_weight, epsilon_1, epsilon_2, clip_threshold, step_size, shrinkage,
      scale_parameter;

  CBOPT_INLINE T Average(T old, T squares) const {
    return old_weight * old + new_weight * (squares + epsilon_1);
  }

  T StepSize(Sums sums, int64_t entries) const {
    const T update_rms = std::sqrt(sums.update / entries);
    const T size = step_size / Maximum<T>(1, update_rms / clip_threshold);
    if (scale_parameter == 0) return size;
    return size * Maximum<T>(epsilon_2, std::sqrt(sums.param / entries));
  }

  void RunVector(const Call& call) const {
    const auto measure = [this](const Tile<T>& x, Lanes<T>& param, Lanes<T>& update) {
      update.Add(x.size, [c = *this, x](int64_t i) {
        const T grad = x.grad[i];
        x.slots[0][i] = c.Average(x.slots[0][i], Square(grad));
        // Divided before it is squared: if the square overflows, the quotient is 0 and not NaN.
        return grad * (grad / x.slots[0][i]);
      });
      param.Add(x.size, [x](int64_t i) { return Square(x.param[i]); });
    };
    const Sums sums = Pass<T>(call, kGrad | kParam | kSlots, measure);
    const auto step = [this, size = StepSize(sums, call.param.size)](const Tile<T>& x, auto&...) {
      Loop(x.size, [shrinkage = shrinkage, size, x](int64_t i) {
        const T param = x.param[i], u = x.grad[i] / std::sqrt(x.slots[0][i]);
        x.Descend(i, AddScaled(size * u, shrinkage, param));
      });
    };
    Pass<T>(call, kGrad | kParam | kSlots | kWrite, step, true);
  }

  void RunMatrices(const Call& call) const {
    const int64_t rows = call.rows, columns = call.columns, all_rows = call.param.size / columns;
    std::vector<T> row_scales(all_rows), column_scales(all_rows / rows * columns);
    const Sums sums = AdvanceFactors(call, row_scales.data(), column_scales.data());
    const T size = StepSize(sums, call.param.size);
    const auto step = [&](int64_t begin, int64_t end) {
      Tiles<T, kTile> tiles(call, kGrad | kParam | kWrite | kUnasked);
      for (int64_t row = begin; row < end; ++row) {
        tiles.Walk(row * columns, (row + 1) * columns, [&](const Tile<T>& x) {
          const T* scales = &column_scales[row / rows * columns + x.begin - row * columns];
          const auto ask = [grad = Ahead(call.grad, x.begin), param = Ahead(call.param, x.begin)](
                               int64_t i) { grad(i), param(i); };
          InLanes(x.size, ask, [=, shrinkage = shrinkage, row_scale = row_scales[row]](int64_t i) {
            const T param = x.param[i], u = x.grad[i] * row_scale * scales[i];
            x.Descend(i, AddScaled(size * u, shrinkage, param));
          });
        });
      }
      return Sums{};
    };
    InParts(call.pool, all_rows, CeilDiv(kChunk, columns), step, true);
  }

  // Moves both factors on, and gives what the gradient is multiplied by along each axis. The
  // update's squared norm is mean(R) times the sum over columns of (the sum of g^2 / R) / C.
  Sums AdvanceFactors(const Call& call, T* row_scales, T* column_scales) const {
    // Each band of rows has its own column sums, so that no two threads add to one number.
    constexpr int64_t kBandRows = 128;
    const int64_t rows = call.rows, columns = call.columns;
    const int64_t matrices = call.param.size / (rows * columns), bands = CeilDiv(rows, kBandRows);
    T* nu_col = static_cast<T*>(call.slots[0].data);
    T* nu_row = static_cast<T*>(call.slots[1].data);
    // For each band, the sums of g^2 and then those of g^2 / R.
    std::vector<T> band_sums(matrices * bands * 2 * columns);

    const auto part = [&](int64_t first_band, int64_t end_band) {
      Tiles<T, kTile> tiles(call, kGrad | kParam | kUnasked), again(call, kGrad | kUnasked);
      Lanes<T> param;
      for (int64_t band = first_band; band < end_band; ++band) {
        const int64_t top = band / bands * rows, begin = top + band % bands * kBandRows;
        for (int64_t row = begin; row < std::min(top + rows, begin + kBandRows); ++row) {
          const int64_t left = row * columns;
          Lanes<T> squares;
          tiles.Walk(left, left + columns, [&](const Tile<T>& x) {
            T* sums = &band_sums[band * 2 * columns + x.begin - left];
            squares.Add(x.size, Ahead(call.grad, x.begin), [x, sums](int64_t i) {
              const T square = Square(x.grad[i]);
              return sums[i] += square, square;
            });
            param.Add(x.size, Ahead(call.param, x.begin),
                      [x](int64_t i) { return Square(x.param[i]); });
          });
          nu_row[row] = Average(nu_row[row], squares.Total() / columns);
          const T scale = row_scales[row] = 1 / std::sqrt(nu_row[row]);
          again.Walk(left, left + columns, [&](const Tile<T>& x) {
            T* sums = &band_sums[(band * 2 + 1) * columns + x.begin - left];
            Loop(x.size, [=](int64_t i) { sums[i] += Square(x.grad[i] * scale); });
          });
        }
      }
      return Sums{param.Total(), 0};
    };
    const int64_t grain = CeilDiv(kChunk, std::min(rows, kBandRows) * columns);
    Sums total = InParts(call.pool, matrices * bands, grain, part);

    for (int64_t matrix = 0; matrix < matrices; ++matrix) {
      T* sums = &band_sums[matrix * bands * 2 * columns];
      for (int64_t band = 1; band < bands; ++band) {
        Loop(2 * columns, [=](int64_t j) { sums[j] += sums[band * 2 * columns + j]; });
      }
      Lanes<T> row_total;
      row_total.Add(rows, [own = nu_row + matrix * rows](int64_t i) { return own[i]; });
      const T root = std::sqrt(row_total.Total() / rows);
      Loop(rows, [root, own = row_scales + matrix * rows](int64_t i) { own[i] *= root; });
      T *nu = nu_col + matrix * columns, *scales = column_scales + matrix * columns;
      Lanes<double> update;
      update.Add(columns, [=, c = *this](int64_t j) {
        nu[j] = c.Average(nu[j], sums[j] / static_cast<T>(rows));
        scales[j] = 1 / std::sqrt(nu[j]);
        return sums[columns + j] * Square<double>(double{root} * scales[j]);
      });
      total.update += update.Total();
    }
    return total;
  }
};

}  // namespace cbopt::CBOPT_VARIANT
