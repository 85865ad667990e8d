// The entry point behind XLA's FFI: checks the buffers, and picks a rule and its types.
//
// Operands: coefficients, gradient, parameter, slots. Results: parameter, slots.
#include <cstring>
#include <new>
#include <string>
#include <string_view>
#include <vector>

#include "adafactor.h"
#include "rules.h"
#include "xla/ffi/api/ffi.h"

namespace cbopt {
namespace {

namespace ffi = xla::ffi;

struct Call {
  ffi::ThreadPool& pool;
  ffi::AnyBuffer coefficients, grad, param;
  std::vector<ffi::AnyBuffer> slots;
};

ffi::Error Refuse(const std::string& reason) {
  return ffi::Error::InvalidArgument("cbopt kernel: " + reason +
                                     ". Reinstall cbopt, or set CBOPT_CPU_KERNELS=0.");
}

// Runs Rule, if each slot has the number of entries that it will touch.
template <typename Rule, typename L, typename... Shape>
ffi::Error Run(const Call& call, L leaf, const std::vector<int64_t>& slot_sizes, Shape... shape) {
  if (call.coefficients.size_bytes() != sizeof(Rule)) return Refuse("wrong number of coefficients");
  if (call.slots.size() != slot_sizes.size()) return Refuse("wrong number of slots");
  for (size_t i = 0; i < slot_sizes.size(); ++i) {
    const ffi::AnyBuffer& slot = call.slots[i];
    if (slot.element_type() != call.coefficients.element_type() ||
        static_cast<int64_t>(slot.element_count()) != slot_sizes[i]) {
      return Refuse("a slot has the wrong size or dtype");
    }
    leaf.slots[i] = static_cast<typename decltype(leaf.slots)::value_type>(slot.untyped_data());
  }
  Rule rule;
  std::memcpy(&rule, call.coefficients.untyped_data(), sizeof rule);
  if (leaf.size > 0) rule.Step(call.pool, leaf, shape...);
  return ffi::Error::Success();
}

template <typename Rule, typename L>
ffi::Error RunUnfactored(const Call& call, L leaf) {
  return Run<Rule>(call, leaf, std::vector<int64_t>(Rule::kSlots, leaf.size));
}

template <typename T, typename L>
ffi::Error RunAdafactor(const Call& call, L leaf) {
  const auto dimensions = call.param.dimensions();
  const size_t rank = dimensions.size();
  if (rank < 2) return RunUnfactored<Adafactor<T>>(call, leaf);
  Matrices shape{1, dimensions[rank - 2], dimensions[rank - 1]};
  for (size_t axis = 0; axis + 2 < rank; ++axis) shape.count *= dimensions[axis];
  const std::vector<int64_t> factor_sizes{shape.count * shape.columns, shape.count * shape.rows};
  return Run<Adafactor<T>>(call, leaf, factor_sizes, shape);
}

template <typename Param, typename Grad, typename T>
ffi::Error RunNamed(std::string_view kernel, const Call& call) {
  const Leaf<Param, Grad, T> leaf{static_cast<int64_t>(call.param.element_count()),
                                  static_cast<Param*>(call.param.untyped_data()),
                                  static_cast<const Grad*>(call.grad.untyped_data()),
                                  {}};
  if (kernel == "momentum") return RunUnfactored<Sgd<T>>(call, leaf);
  if (kernel == "adagrad") return RunUnfactored<AdaGrad<T>>(call, leaf);
  if (kernel == "adam") return RunUnfactored<Adam<T, false>>(call, leaf);
  if (kernel == "amsgrad") return RunUnfactored<Adam<T, true>>(call, leaf);
  if (kernel == "lion") return RunUnfactored<Lion<T>>(call, leaf);
  if (kernel == "lamb") return RunUnfactored<Lamb<T>>(call, leaf);
  if (kernel == "adafactor") return RunAdafactor<T>(call, leaf);
  return Refuse("there is none named " + std::string(kernel));
}

ffi::Error RunTyped(std::string_view kernel, const Call& call) {
  const auto has = [&](ffi::DataType param, ffi::DataType grad, ffi::DataType state) {
    return call.param.element_type() == param && call.grad.element_type() == grad &&
           call.coefficients.element_type() == state;
  };
  using ffi::BF16, ffi::F32, ffi::F64;
  if (has(F32, F32, F32)) return RunNamed<float, float, float>(kernel, call);
  if (has(F32, BF16, F32)) return RunNamed<float, BFloat16, float>(kernel, call);
  if (has(BF16, BF16, F32)) return RunNamed<BFloat16, BFloat16, float>(kernel, call);
  if (has(BF16, F32, F32)) return RunNamed<BFloat16, float, float>(kernel, call);
  if (has(F64, F64, F64)) return RunNamed<double, double, double>(kernel, call);
  return Refuse("unsupported dtypes");
}

ffi::Error Step(ffi::ThreadPool pool, std::string_view kernel, ffi::AnyBuffer coefficients,
                ffi::AnyBuffer grad, ffi::RemainingArgs operands, ffi::RemainingRets results) try {
  if (operands.empty() || operands.size() != results.size()) return Refuse("wrong operand count");
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t i = 0; i < operands.size(); ++i) {
    auto operand = operands.get<ffi::AnyBuffer>(i);
    auto result = results.get<ffi::AnyBuffer>(i);
    // XLA aliases the two, and first copies an operand that someone else still needs.
    if (!operand.has_value() || !result.has_value() ||
        operand->untyped_data() != (*result)->untyped_data()) {
      return Refuse("each result must alias its operand");
    }
    buffers.push_back(*operand);
  }
  if (grad.element_count() != buffers[0].element_count()) return Refuse("wrong gradient size");
  return RunTyped(kernel,
                  {pool, coefficients, grad, buffers[0], {buffers.begin() + 1, buffers.end()}});
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "cbopt kernel: out of memory.");
}

}  // namespace
}  // namespace cbopt

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(cbopt_step, cbopt::Step,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<std::string_view>("kernel")
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .Arg<xla::ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .RemainingRets());
#pragma GCC visibility pop
