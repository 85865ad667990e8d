// Adafactor, after `_update` in cbopt/optimizers/adafactor.py. Each stage needs a sum over the
// whole of the one before: the factors, then the size of the update, then the step.
#pragma once

#include <cmath>
#include <vector>

#include "loops.h"

namespace cbopt {

// A leaf of rank two or more, as a stack of matrices.
struct Matrices {
  int64_t count, rows, columns;
};

template <typename T>
struct Adafactor {
  static constexpr size_t kSlots = 1;  // For a vector. Matrices have two: nu_col, nu_row.
  T old_weight, new_weight, epsilon_1, epsilon_2, clip_threshold, step_size, shrinkage,
      scale_parameter;

  T Average(T old, T squares) const {
    return old_weight * old + new_weight * (squares + epsilon_1);
  }

  T StepSize(Squares squares, int64_t entries) const {
    const T update_rms = std::sqrt(squares.update / entries);
    const T size = step_size / Maximum<T>(1, update_rms / clip_threshold);
    if (scale_parameter == 0) return size;
    return size * Maximum<T>(epsilon_2, std::sqrt(squares.param / entries));
  }

  template <typename L>
  void Step(xla::ffi::ThreadPool& pool, L leaf) const {
    const auto squares = SumParts(pool, leaf.size, kChunk, [&](int64_t begin, int64_t end) {
      const double update = Sum<T>(begin, end, [c = *this, leaf](int64_t i) {
        const T grad = leaf.grad[i];
        leaf.slots[0][i] = c.Average(leaf.slots[0][i], Square(grad));
        // Divided before it is squared: if the square overflows, the quotient is 0 and not NaN.
        return grad * (grad / leaf.slots[0][i]);
      });
      const auto param = [leaf](int64_t i) { return Square<T>(leaf.param[i]); };
      return Squares{Sum<T>(begin, end, param), update};
    });
    ForEach(pool, leaf.size, [c = *this, leaf, size = StepSize(squares, leaf.size)](int64_t i) {
      const T param = leaf.param[i], u = leaf.grad[i] / std::sqrt(leaf.slots[0][i]);
      leaf.param[i] = param - AddScaled(size * u, c.shrinkage, param);
    });
  }

  template <typename L>
  void Step(xla::ffi::ThreadPool& pool, L leaf, Matrices shape) const {
    const int64_t columns = shape.columns, all_rows = shape.count * shape.rows;
    const int64_t grain = CeilDiv(kChunk, columns);
    std::vector<T> row_scales(all_rows), column_scales(shape.count * columns);
    AdvanceFactors(pool, leaf, shape, row_scales.data(), column_scales.data());

    // The update along one row, before clipping, as a function of the column.
    const auto direction = [&](int64_t row) {
      return [grad = leaf.grad + row * columns, row_scale = row_scales[row],
              column_scale = &column_scales[row / shape.rows * columns]](int64_t j) {
        return grad[j] * row_scale * column_scale[j];
      };
    };
    const auto squares = SumParts(pool, all_rows, grain, [&](int64_t begin, int64_t end) {
      Squares part;
      for (int64_t row = begin; row < end; ++row) {
        part.update += Sum<T>(0, columns, [u = direction(row)](int64_t j) { return Square(u(j)); });
      }
      if (scale_parameter != 0) {
        const auto param = [leaf](int64_t i) { return Square<T>(leaf.param[i]); };
        part.param = Sum<T>(begin * columns, end * columns, param);
      }
      return part;
    });
    const T size = StepSize(squares, leaf.size);
    ParallelFor(pool, CeilDiv(all_rows, grain), [&](int64_t task) {
      for (int64_t row = task * grain; row < std::min(all_rows, (task + 1) * grain); ++row) {
        Loop(0, columns,
             [c = *this, size, u = direction(row), params = leaf.param + row * columns](int64_t j) {
               const T param = params[j];
               params[j] = param - AddScaled(size * u(j), c.shrinkage, param);
             });
      }
    });
  }

  // Moves both factors on, and gives what the gradient is multiplied by along each axis.
  template <typename L>
  void AdvanceFactors(xla::ffi::ThreadPool& pool, L leaf, Matrices shape, T* row_scales,
                      T* column_scales) const {
    // Each band of rows has its own column sums, so that no two threads add to one number.
    constexpr int64_t kBandRows = 128;
    const int64_t rows = shape.rows, columns = shape.columns;
    const int64_t bands = CeilDiv(rows, kBandRows), all_bands = shape.count * bands;
    const int64_t grain = CeilDiv(kChunk, std::min(rows, kBandRows) * columns);
    T *nu_col = leaf.slots[0], *nu_row = leaf.slots[1];
    std::vector<T> band_sums(all_bands * columns);

    ParallelFor(pool, CeilDiv(all_bands, grain), [&](int64_t task) {
      for (int64_t band = task * grain; band < std::min(all_bands, (task + 1) * grain); ++band) {
        const int64_t top = band / bands * rows, begin = top + band % bands * kBandRows;
        T* sums = &band_sums[band * columns];
        for (int64_t row = begin; row < std::min(top + rows, begin + kBandRows); ++row) {
          const double total = Sum<T>(0, columns, [sums, grad = leaf.grad + row * columns](auto j) {
            const T square = Square<T>(grad[j]);
            sums[j] += square;
            return square;
          });
          nu_row[row] = Average(nu_row[row], total / columns);
        }
      }
    });

    for (int64_t matrix = 0; matrix < shape.count; ++matrix) {
      const int64_t top = matrix * rows, left = matrix * columns;
      T* sums = &band_sums[left * bands];
      for (int64_t band = 1; band < bands; ++band) {
        Loop(0, columns, [=](int64_t j) { sums[j] += sums[band * columns + j]; });
      }
      for (int64_t j = 0; j < columns; ++j) {
        nu_col[left + j] = Average(nu_col[left + j], sums[j] / rows);
        column_scales[left + j] = 1 / std::sqrt(nu_col[left + j]);
      }
      const T root = std::sqrt(Sum<T>(top, top + rows, [=](int64_t i) { return nu_row[i]; }) / rows);
      Loop(top, top + rows, [=](int64_t i) { row_scales[i] = root / std::sqrt(nu_row[i]); });
    }
  }
};

}  // namespace cbopt
