// The entry points behind XLA's FFI. They check the buffers, and pick the widest instruction set.
#include <algorithm>
#include <cstring>
#include <new>
#include <optional>
#include <string>

#include "call.h"
#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace cbopt {
namespace {

namespace ffi = xla::ffi;
using Operand = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;

// What one member of a batch has of an operand or a result.
struct Buffer {
  void* data;
  int64_t size;
  ffi::DataType type;
  ffi::Span<const int64_t> axes;
};

// Under vmap every operand and result starts with the same axes, which are all that a scalar has.
class Batch {
 public:
  explicit Batch(Operand scalar) : axes_(scalar.dimensions()), size_(scalar.element_count()) {}

  int64_t Size() const { return size_; }

  bool Spans(const std::vector<Operand>& operands) const {
    return std::all_of(operands.begin(), operands.end(), [this](Operand operand) {
      const auto axes = operand.dimensions();
      return axes.size() >= axes_.size() && std::equal(axes_.begin(), axes_.end(), axes.begin());
    });
  }

  Buffer Member(Operand operand, int64_t index) const {
    const auto axes = operand.dimensions();
    return {static_cast<char*>(operand.untyped_data()) + operand.size_bytes() / size_ * index,
            static_cast<int64_t>(operand.element_count()) / size_, operand.element_type(),
            {axes.begin() + axes_.size(), axes.size() - axes_.size()}};
  }

 private:
  ffi::Span<const int64_t> axes_;
  int64_t size_;
};

ffi::Error Refuse(const std::string& reason) {
  return ffi::Error::InvalidArgument("cbopt kernel: " + reason +
                                     ". Reinstall cbopt, or set CBOPT_CPU_KERNELS=0.");
}

// The buffer, if it holds floats that arithmetic of this width can read.
std::optional<Tensor> Floats(Buffer buffer, bool is_wide) {
  const ffi::DataType type = buffer.type;
  if (is_wide ? type != ffi::F64 : type != ffi::F32 && type != ffi::BF16) return std::nullopt;
  const Format narrow = type == ffi::F32 ? Format::kFloat32 : Format::kBFloat16;
  return Tensor{buffer.data, buffer.size, is_wide ? Format::kFloat64 : narrow};
}

bool IsNumber(Buffer buffer, bool is_wide) {
  return buffer.size == 1 && buffer.type == (is_wide ? ffi::F64 : ffi::F32);
}

double Read(Buffer number) {
  if (number.type == ffi::F64) return *static_cast<double*>(number.data);
  return *static_cast<float*>(number.data);
}

void Write(Buffer number, double value) {
  if (number.type == ffi::F64) {
    *static_cast<double*>(number.data) = value;
  } else {
    *static_cast<float*>(number.data) = static_cast<float>(value);
  }
}

// Fills in all that makes up the gradient. An empty anchor is none.
const char* TakeGradient(Call& call, Buffer scale, Buffer pull, Buffer grad, Buffer anchor,
                         Buffer param) {
  const bool is_wide = grad.type == ffi::F64;
  const auto g = Floats(grad, is_wide), a = Floats(anchor, is_wide), p = Floats(param, is_wide);
  if (!g || !a || !p || !IsNumber(scale, is_wide) || !IsNumber(pull, is_wide)) {
    return "unsupported dtypes";
  }
  if (g->size != p->size) return "wrong gradient size";
  if (a->size != 0 && a->size != p->size) return "wrong anchor size";
  static constexpr uint32_t kWhole = 0;
  call.grad = *g, call.anchor = *a, call.param = *p;
  call.places = &kWhole, call.run = p->size;
  call.scale = Read(scale), call.pull = Read(pull);
  const auto axes = param.axes;
  if (axes.size() >= 2) call.rows = axes[axes.size() - 2], call.columns = axes.back();
  return nullptr;
}

// Fills in the slots. Codes are followed by their scales.
const char* TakeSlots(Call& call, const std::vector<Buffer>& buffers) {
  const bool is_wide = call.grad.format == Format::kFloat64;
  for (size_t i = 0; i < buffers.size(); ++i) {
    std::optional<Tensor> slot = Floats(buffers[i], is_wide);
    const ffi::DataType type = buffers[i].type;
    if ((type == ffi::S8 || type == ffi::U8) && !is_wide && i + 1 < buffers.size()) {
      const Buffer codes = buffers[i], scales = buffers[++i];
      if (scales.type != ffi::S16 || scales.size * kBlock != codes.size) {
        return "the scales do not fit their codes";
      }
      slot = Tensor{codes.data, codes.size,
                    type == ffi::S8 ? Format::kSignedCodes : Format::kSquareCodes,
                    static_cast<int16_t*>(scales.data)};
    }
    if (!slot) return "a slot has the wrong size or dtype";
    if (call.slot_count == kMostSlots) return "wrong number of slots";
    call.slots[call.slot_count++] = *slot;
  }
  return nullptr;
}

// Fills in what a step reads beside the gradient and the slots, and where it writes.
const char* TakeStep(Call& call, Buffer coefficients, Buffer count, Buffer salt, Buffer result) {
  const bool is_wide = call.grad.format == Format::kFloat64;
  const auto written = Floats(result, is_wide);
  if (!written || coefficients.type != (is_wide ? ffi::F64 : ffi::F32) || count.type != ffi::S32 ||
      salt.type != ffi::U32) {
    return "unsupported dtypes";
  }
  if (written->size != call.param.size || count.size != 1 || salt.size != 1) return "wrong sizes";
  call.coefficients = *Floats(coefficients, is_wide), call.result = *written;
  call.count = *static_cast<uint32_t*>(count.data), call.salt = *static_cast<uint32_t*>(salt.data);
  call.is_stochastic = call.salt != 0;
  return nullptr;
}

// Fills in where the runs of a device's part start. It follows the slots, whose blocks stay whole.
const char* TakePlaces(Call& call, Buffer places) {
  if (places.type != ffi::U32 || places.size == 0 || call.param.size % places.size != 0) {
    return "the places do not fit the parameter";
  }
  call.places = static_cast<uint32_t*>(places.data), call.run = call.param.size / places.size;
  const auto has_codes = [](const Tensor& slot) { return slot.scales != nullptr; };
  const bool cuts_blocks =
      call.run % kBlock != 0 && std::any_of(call.slots.begin(), call.slots.end(), has_codes);
  return cuts_blocks ? "the places do not fit the blocks" : nullptr;
}

// `vector_bits` is an upper limit.
template <typename... Arguments>
auto RunWidest([[maybe_unused]] int64_t vector_bits, Arguments&... arguments) {
#if defined(CBOPT_X86_VARIANTS)
  if (vector_bits >= 512 && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    return avx512::Run(arguments...);
  }
  if (vector_bits >= 256 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return avx2::Run(arguments...);
  }
#endif
  return baseline::Run(arguments...);
}

// Calls run(call, member) for each member, side by side, since one may be too small to share out.
// `run` returns null, or why it refuses.
template <typename Run>
ffi::Error ForEach(const Batch& batch, const Call& shared, Run run) {
  std::atomic<const char*> refusal{nullptr};
  std::atomic<bool> lacks_memory{false};
  const auto task = [&](int64_t index) {
    try {
      const auto member = [&](Operand operand) { return batch.Member(operand, index); };
      if (const char* reason = run(shared, member)) refusal = reason;
    } catch (const std::bad_alloc&) {
      lacks_memory = true;
    }
  };
  RunTasks(shared.pool, batch.Size(), &task, [](const void* erased, int64_t index) {
    (*static_cast<decltype(&task)>(erased))(index);
  });
  if (lacks_memory) return {ffi::ErrorCode::kResourceExhausted, "cbopt kernel: out of memory."};
  return refusal ? Refuse(std::string(shared.kernel) + ": " + refusal.load())
                 : ffi::Error::Success();
}

// XLA aliases each slot with its result, and first copies one that someone else still needs.
const char* TakeAliased(ffi::RemainingArgs old_slots, ffi::RemainingRets new_slots,
                        std::vector<Operand>& slots) {
  if (old_slots.size() != new_slots.size()) return "wrong operand count";
  for (size_t i = 0; i < old_slots.size(); ++i) {
    auto before = old_slots.get<Operand>(i);
    auto after = new_slots.get<Operand>(i);
    if (!before.has_value() || !after.has_value() ||
        before->untyped_data() != (*after)->untyped_data()) {
      return "each slot must alias its result";
    }
    slots.push_back(*before);
  }
  return nullptr;
}

// One step. The remaining operands are the slots, which change in place. The parameter changes only
// if XLA has made it the result. A salt of zero rounds to nearest.
ffi::Error Step(ffi::ThreadPool pool, std::string_view kernel, bool is_additive,
                int64_t vector_bits, Operand coefficients, Operand count, Operand salt,
                Operand places, Operand scale, Operand pull, Operand grad, Operand anchor,
                Operand /* after */, Operand param, ffi::RemainingArgs old_slots, Result result,
                ffi::RemainingRets new_slots) {
  std::vector<Operand> slots;
  if (const char* refusal = TakeAliased(old_slots, new_slots, slots)) return Refuse(refusal);
  const Batch batch(scale);
  if (!batch.Spans({coefficients, count, salt, places, pull, grad, anchor, param, *result}) ||
      !batch.Spans(slots)) {
    return Refuse("wrong batch axes");
  }
  Call shared{};
  shared.pool = &pool, shared.kernel = kernel, shared.is_additive = is_additive;
  return ForEach(batch, shared, [&](Call call, auto own) {
    std::vector<Buffer> own_slots;
    for (Operand slot : slots) own_slots.push_back(own(slot));
    auto refusal = TakeGradient(call, own(scale), own(pull), own(grad), own(anchor), own(param));
    if (!refusal) refusal = TakeSlots(call, own_slots);
    if (!refusal) refusal = TakePlaces(call, own(places));
    if (!refusal) refusal = TakeStep(call, own(coefficients), own(count), own(salt), own(*result));
    Sums sums;
    return refusal ? refusal : RunWidest(vector_bits, call, sums);
  });
}

// The squared norm of the gradient that a rule would see.
ffi::Error Measure(ffi::ThreadPool pool, int64_t vector_bits, Operand scale, Operand pull,
                   Operand grad, Operand anchor, Operand param, Result squares) {
  const Batch batch(scale);
  if (!batch.Spans({pull, grad, anchor, param, *squares})) return Refuse("wrong batch axes");
  Call shared{};
  shared.pool = &pool, shared.kernel = "measure";
  return ForEach(batch, shared, [&](Call call, auto own) -> const char* {
    auto refusal = TakeGradient(call, own(scale), own(pull), own(grad), own(anchor), own(param));
    if (refusal) return refusal;
    if (!IsNumber(own(*squares), scale.element_type() == ffi::F64)) return "unsupported dtypes";
    Sums sums;
    refusal = RunWidest(vector_bits, call, sums);
    Write(own(*squares), sums.update);
    return refusal;
  });
}

// One step of `lifelong`. The remaining operands are the leaves of rule.py's `Tensor`.
ffi::Error Lifelong(ffi::ThreadPool pool, ffi::Span<const float> constants, bool has_outputs_first,
                    bool is_additive, int64_t vector_bits, Operand now, Operand grad, Operand param,
                    ffi::RemainingArgs old_slots, Result result, Result slope,
                    ffi::RemainingRets new_slots) {
  std::vector<Operand> slots;
  if (const char* refusal = TakeAliased(old_slots, new_slots, slots)) return Refuse(refusal);
  const Batch batch(*slope);
  if (!batch.Spans({now, grad, param, *result}) || !batch.Spans(slots)) {
    return Refuse("wrong batch axes");
  }
  if (constants.size() * sizeof(float) != sizeof(LifelongCall::Constants)) {
    return Refuse("wrong number of constants");
  }
  Call shared{};
  shared.pool = &pool, shared.kernel = "lifelong";
  return ForEach(batch, shared, [&](const Call&, auto own) -> const char* {
    LifelongCall call{};
    call.pool = &pool, call.has_outputs_first = has_outputs_first, call.is_additive = is_additive;
    std::memcpy(&call.c, constants.begin(), sizeof call.c);
    const auto axes = own(param).axes;
    if (axes.size() != 2 || slots.size() < 8) return "wrong operand count";
    call.rows = axes[0], call.columns = axes[1], call.rank = own(slots[6]).size - 1;
    const int64_t size = call.rows * call.columns;
    const int64_t inputs = axes[has_outputs_first ? 1 : 0],
                  outputs = axes[has_outputs_first ? 0 : 1];
    const size_t without_decay = call.rank > 0 ? 12 : 8;
    const bool decays = slots.size() == without_decay + 1;
    if (!decays && slots.size() != without_decay) return "wrong number of slots";

    bool fits = size > 0 && call.rank >= 0 && call.rank <= LifelongCall::kMostRank;
    const auto take = [&](Operand operand, int64_t wanted, ffi::DataType type = ffi::F32) {
      const Buffer buffer = own(operand);
      fits = fits && buffer.size == wanted && buffer.type == type;
      return static_cast<float*>(buffer.data);
    };
    const float* numbers = take(now, sizeof call.now / sizeof(float));
    call.grad = take(grad, size), call.param = take(param, size);
    call.result = take(*result, size), call.slope = take(*slope, 1);
    auto slot = slots.begin();
    call.trail = take(*slot++, size);
    call.input_energy = take(*slot++, inputs);
    call.output_energy = take(*slot++, outputs);
    call.age = reinterpret_cast<int32_t*>(take(*slot++, 1, ffi::S32));
    call.scale = take(*slot++, 1);
    call.log_growth = take(*slot++, 1);
    call.log_rates = take(*slot++, 1 + call.rank);
    call.spreads = take(*slot++, 2 + call.rank);
    if (decays) call.log_decay = take(*slot++, 1);
    if (call.rank > 0) {
      call.basis = take(*slot++, call.rank * inputs);
      call.pull = take(*slot++, call.rank * inputs);
      call.strength = take(*slot++, call.rank);
      call.lead = take(*slot++, call.rank * outputs);
    }
    if (!fits) return "an operand has the wrong size or dtype";
    std::memcpy(&call.now, numbers, sizeof call.now);
    RunWidest(vector_bits, call);
    return nullptr;
  });
}

// Of the floats whose bits these are, those that are NaN or +inf.
template <typename Bits>
int64_t CountBroken(Buffer weights, Bits infinity) {
  const Bits* bits = static_cast<const Bits*>(weights.data);
  constexpr Bits kMagnitude = static_cast<Bits>(~Bits{0}) >> 1;
  return std::count_if(bits, bits + weights.size,
                       [=](Bits x) { return x == infinity || (x & kMagnitude) > infinity; });
}

int64_t CountBroken(Buffer weights) {
  if (weights.type == ffi::F16) return CountBroken<uint16_t>(weights, 0x7c00);
  if (weights.type == ffi::BF16) return CountBroken<uint16_t>(weights, 0x7f80);
  if (weights.type == ffi::F32) return CountBroken<uint32_t>(weights, 0x7f800000);
  return weights.type == ffi::F64 ? CountBroken<uint64_t>(weights, 0x7ff0000000000000) : 0;
}

// See refusal.py. The result lies where the value does, and only keeps the call in the program.
ffi::Error RefuseBroken(std::string_view message, Operand, Operand counts,
                        ffi::RemainingArgs weights, Result) {
  const Batch batch(counts);
  if (counts.element_type() != ffi::S32) return Refuse("unsupported dtypes");
  for (int64_t member = 0; member < batch.Size(); ++member) {
    int64_t left = *static_cast<int32_t*>(batch.Member(counts, member).data);
    if (left == 0) continue;
    for (size_t i = 0; i < weights.size(); ++i) {
      const auto own = weights.get<Operand>(i);
      if (!own.has_value() || !batch.Spans({*own})) return Refuse("wrong batch axes");
      left -= CountBroken(batch.Member(*own, member));
    }
    if (left == 0) return ffi::Error::InvalidArgument(std::string(message));
  }
  return ffi::Error::Success();
}

}  // namespace
}  // namespace cbopt

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(cbopt_step, cbopt::Step,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<bool>("is_additive")
                                  .Attr<int64_t>("vector_bits")
                                  .Arg<cbopt::Operand>()
                                  .Arg<cbopt::Operand>()
                                  .Arg<cbopt::Operand>()
                                  .Arg<cbopt::Operand>()
                                  .Arg<cbopt::Operand>()
                                  .Arg<cbopt::Operand>()
                                  .Arg<cbopt::Operand>()
                                  .Arg<cbopt::Operand>()
                                  .Arg<cbopt::Operand>()
                                  .Arg<cbopt::Operand>()
                                  .RemainingArgs()
                                  .Ret<cbopt::Operand>()
                                  .RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cbopt_measure, cbopt::Measure,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<int64_t>("vector_bits")
                                  .Arg<cbopt::Operand>()
                                  .Arg<cbopt::Operand>()
                                  .Arg<cbopt::Operand>()
                                  .Arg<cbopt::Operand>()
                                  .Arg<cbopt::Operand>()
                                  .Ret<cbopt::Operand>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cbopt_lifelong, cbopt::Lifelong,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<xla::ffi::Span<const float>>("constants")
                                  .Attr<bool>("has_outputs_first")
                                  .Attr<bool>("is_additive")
                                  .Attr<int64_t>("vector_bits")
                                  .Arg<cbopt::Operand>()
                                  .Arg<cbopt::Operand>()
                                  .Arg<cbopt::Operand>()
                                  .RemainingArgs()
                                  .Ret<cbopt::Operand>()
                                  .Ret<cbopt::Operand>()
                                  .RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cbopt_refuse, cbopt::RefuseBroken,
                              xla::ffi::Ffi::Bind()
                                  .Attr<std::string_view>("message")
                                  .Arg<cbopt::Operand>()
                                  .Arg<cbopt::Operand>()
                                  .RemainingArgs()
                                  .Ret<cbopt::Operand>());
#pragma GCC visibility pop
