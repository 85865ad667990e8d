// Picks a rule by its name, and checks that the call fits it. CBOPT_VARIANT names the instruction
// set that this copy is compiled for.
#include "adafactor.h"
#include "pairs.h"
#include "rules.h"

namespace cbopt::CBOPT_VARIANT {
namespace {

// Calls run(rule), if the call has its coefficients and slots of these sizes.
template <typename Rule, typename Action>
const char* Checked(const Call& call, const std::vector<int64_t>& sizes, Action run) {
  const size_t width = call.coefficients.format == Format::kFloat64 ? 8 : 4;
  if (call.coefficients.size * width != sizeof(Rule)) return "wrong number of coefficients";
  if (call.slot_count != static_cast<int>(sizes.size())) return "wrong number of slots";
  for (int slot = 0; slot < call.slot_count; ++slot) {
    if (call.slots[slot].size != sizes[slot]) return "a slot has the wrong size or dtype";
    if (call.slots[slot].scales && !call.is_stochastic) return "codes need stochastic rounding";
  }
  Rule rule;
  std::memcpy(&rule, call.coefficients.data, sizeof rule);
  if (call.param.size > 0) run(rule);
  return nullptr;
}

template <typename T, typename Rule>
const char* RunEach(const Call& call) {
  const std::vector<int64_t> sizes(Rule::kSlotCount, call.param.size);
  return Checked<Rule>(call, sizes, [&](const Rule& rule) {
    // Each rule in pairs adds four loops to the build, so only the commonest gets them.
    if constexpr (std::is_same_v<Rule, Adam<float, false>>) {
      if (TryInPairs(call, rule)) return;
    }
    StepEach<T>(call, rule);
  });
}

bool HasNarrowSlots(const Call& call) {
  return std::any_of(call.slots.begin(), call.slots.begin() + call.slot_count,
                     [&](const Tensor& slot) { return slot.format != call.coefficients.format; });
}

template <typename T>
const char* RunLamb(const Call& call) {
  return Checked<Lamb<T>>(call, {call.param.size, call.param.size}, [&](const Lamb<T>& rule) {
    HasNarrowSlots(call) ? rule.template Run<true>(call) : rule.template Run<false>(call);
  });
}

template <typename T>
const char* RunAdafactor(const Call& call) {
  if (HasNarrowSlots(call)) return "a slot has the wrong size or dtype";
  const int64_t size = call.param.size;
  if (size == 0 || call.rows == 0) {
    return Checked<Adafactor<T>>(call, {size}, [&](auto rule) { rule.RunVector(call); });
  }
  return Checked<Adafactor<T>>(call, {size / call.rows, size / call.columns},
                               [&](auto rule) { rule.RunMatrices(call); });
}

template <typename T>
const char* RunNamed(const Call& call, Sums& sums) {
  const std::string_view name = call.kernel;
  if (name == "momentum") return RunEach<T, Sgd<T>>(call);
  if (name == "adagrad") return RunEach<T, AdaGrad<T>>(call);
  if (name == "adam") return RunEach<T, Adam<T, false>>(call);
  if (name == "amsgrad") return RunEach<T, Adam<T, true>>(call);
  if (name == "adan") return RunEach<T, Adan<T>>(call);
  if (name == "rmsprop") return RunEach<T, RmsProp<T, false, false>>(call);
  if (name == "rmsprop_momentum") return RunEach<T, RmsProp<T, false, true>>(call);
  if (name == "rmsprop_centered") return RunEach<T, RmsProp<T, true, false>>(call);
  if (name == "rmsprop_centered_momentum") return RunEach<T, RmsProp<T, true, true>>(call);
  if (name == "lion") return RunEach<T, Lion<T>>(call);
  if (name == "adafactor") return RunAdafactor<T>(call);
  if (name == "lamb") return RunLamb<T>(call);
  if (name != "measure") return "there is none of that name";
  sums = Pass<T>(call, kGrad, [](const Tile<T>& tile, Lanes<T>&, Lanes<T>& update) {
    update.Add(tile.size, [grad = tile.grad](int64_t i) { return Square(grad[i]); });
  });
  return nullptr;
}

}  // namespace

const char* Run(const Call& call, Sums& sums) {
  const bool is_wide = call.grad.format == Format::kFloat64;
  return is_wide ? RunNamed<double>(call, sums) : RunNamed<float>(call, sums);
}

}  // namespace cbopt::CBOPT_VARIANT
