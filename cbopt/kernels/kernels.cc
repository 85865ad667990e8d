// The entry points behind XLA's FFI. They check the buffers, and pick the widest instruction set.
#include <new>
#include <optional>
#include <string>

#include "call.h"
#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace cbopt {
namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;

ffi::Error Refuse(const std::string& reason) {
  return ffi::Error::InvalidArgument("cbopt kernel: " + reason +
                                     ". Reinstall cbopt, or set CBOPT_CPU_KERNELS=0.");
}

// The buffer, if it holds floats that arithmetic of this width can read.
std::optional<Tensor> Floats(Buffer buffer, bool is_wide) {
  Tensor tensor{buffer.untyped_data(), static_cast<int64_t>(buffer.element_count())};
  const ffi::DataType type = buffer.element_type();
  if (is_wide ? type != ffi::F64 : type != ffi::F32 && type != ffi::BF16) return std::nullopt;
  tensor.format = is_wide ? Format::kFloat64 : type == ffi::F32 ? Format::kFloat32 : Format::kBFloat16;
  return tensor;
}

bool IsNumber(Buffer buffer, bool is_wide) {
  return buffer.element_count() == 1 && buffer.element_type() == (is_wide ? ffi::F64 : ffi::F32);
}

double Read(Buffer number) {
  if (number.element_type() == ffi::F64) return *number.typed_data<double>();
  return *number.typed_data<float>();
}

void Write(Buffer number, double value) {
  if (number.element_type() == ffi::F64) {
    *number.typed_data<double>() = value;
  } else {
    *number.typed_data<float>() = static_cast<float>(value);
  }
}

// Fills in all that makes up the gradient. An empty anchor is none.
const char* TakeGradient(Call& call, Buffer scale, Buffer pull, Buffer grad, Buffer anchor,
                         Buffer param) {
  const bool is_wide = grad.element_type() == ffi::F64;
  const auto g = Floats(grad, is_wide), a = Floats(anchor, is_wide), p = Floats(param, is_wide);
  if (!g || !a || !p || !IsNumber(scale, is_wide) || !IsNumber(pull, is_wide)) {
    return "unsupported dtypes";
  }
  if (g->size != p->size) return "wrong gradient size";
  if (a->size != 0 && a->size != p->size) return "wrong anchor size";
  call.grad = *g, call.anchor = *a, call.param = *p;
  call.scale = Read(scale), call.pull = Read(pull);
  const auto axes = param.dimensions();
  if (axes.size() >= 2) call.rows = axes[axes.size() - 2], call.columns = axes.back();
  return nullptr;
}

// Fills in the slots. Codes are followed by their scales.
const char* TakeSlots(Call& call, const std::vector<Buffer>& buffers) {
  const bool is_wide = call.grad.format == Format::kFloat64;
  for (size_t i = 0; i < buffers.size(); ++i) {
    std::optional<Tensor> slot = Floats(buffers[i], is_wide);
    const ffi::DataType type = buffers[i].element_type();
    if ((type == ffi::S8 || type == ffi::U8) && !is_wide && i + 1 < buffers.size()) {
      const Buffer codes = buffers[i], scales = buffers[++i];
      if (scales.element_type() != ffi::S16 ||
          scales.element_count() * kBlock != codes.element_count()) {
        return "the scales do not fit their codes";
      }
      slot = Tensor{codes.untyped_data(), static_cast<int64_t>(codes.element_count()),
                    type == ffi::S8 ? Format::kSignedCodes : Format::kSquareCodes,
                    scales.typed_data<int16_t>()};
    }
    if (!slot) return "a slot has the wrong size or dtype";
    if (call.slot_count == kMostSlots) return "wrong number of slots";
    call.slots[call.slot_count++] = *slot;
  }
  return nullptr;
}

// `vector_bits` is an upper limit.
ffi::Error RunWidest(const Call& call, [[maybe_unused]] int64_t vector_bits, Sums& sums) try {
  auto run = baseline::Run;
#if defined(CBOPT_X86_VARIANTS)
  if (vector_bits >= 256 && __builtin_cpu_supports("avx2")) run = avx2::Run;
  if (vector_bits >= 512 && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    run = avx512::Run;
  }
#endif
  const char* refusal = run(call, sums);
  return refusal ? Refuse(std::string(call.kernel) + ": " + refusal) : ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "cbopt kernel: out of memory.");
}

// One step. The remaining operands are the parameter and its slots, which change in place. A salt
// of zero rounds to nearest.
ffi::Error Step(ffi::ThreadPool pool, std::string_view kernel, int64_t vector_bits,
                Buffer coefficients, ffi::BufferR0<ffi::S32> count, ffi::BufferR0<ffi::U32> salt,
                Buffer scale, Buffer pull, Buffer grad, Buffer anchor, Buffer /* after */,
                ffi::RemainingArgs operands, ffi::RemainingRets results) {
  if (operands.empty() || operands.size() != results.size()) return Refuse("wrong operand count");
  std::vector<Buffer> buffers;
  for (size_t i = 0; i < operands.size(); ++i) {
    auto operand = operands.get<Buffer>(i);
    auto result = results.get<Buffer>(i);
    // XLA aliases the two, and first copies an operand that someone else still needs.
    if (!operand.has_value() || !result.has_value() ||
        operand->untyped_data() != (*result)->untyped_data()) {
      return Refuse("each result must alias its operand");
    }
    buffers.push_back(*operand);
  }
  Call call{};
  call.pool = &pool, call.kernel = kernel;
  const char* refusal = TakeGradient(call, scale, pull, grad, anchor, buffers[0]);
  if (!refusal) refusal = TakeSlots(call, {buffers.begin() + 1, buffers.end()});
  if (refusal) return Refuse(refusal);
  if (coefficients.element_type() != scale.element_type()) return Refuse("unsupported dtypes");
  call.coefficients = *Floats(coefficients, scale.element_type() == ffi::F64);
  call.count = static_cast<uint32_t>(*count.typed_data()), call.salt = *salt.typed_data();
  call.is_stochastic = call.salt != 0;
  Sums sums;
  return RunWidest(call, vector_bits, sums);
}

// The squared norm of the gradient that a rule would see.
ffi::Error Measure(ffi::ThreadPool pool, int64_t vector_bits, Buffer scale, Buffer pull,
                   Buffer grad, Buffer anchor, Buffer param, Result squares) {
  Call call{};
  call.pool = &pool, call.kernel = "measure";
  if (auto refusal = TakeGradient(call, scale, pull, grad, anchor, param)) return Refuse(refusal);
  const bool is_wide = scale.element_type() == ffi::F64;
  if (!IsNumber(*squares, is_wide)) return Refuse("unsupported dtypes");
  Sums sums;
  ffi::Error error = RunWidest(call, vector_bits, sums);
  Write(*squares, sums.update);
  return error;
}

}  // namespace
}  // namespace cbopt

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(cbopt_step, cbopt::Step,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<int64_t>("vector_bits")
                                  .Arg<cbopt::Buffer>()
                                  .Arg<xla::ffi::BufferR0<xla::ffi::S32>>()
                                  .Arg<xla::ffi::BufferR0<xla::ffi::U32>>()
                                  .Arg<cbopt::Buffer>()
                                  .Arg<cbopt::Buffer>()
                                  .Arg<cbopt::Buffer>()
                                  .Arg<cbopt::Buffer>()
                                  .Arg<cbopt::Buffer>()
                                  .RemainingArgs()
                                  .RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cbopt_measure, cbopt::Measure,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<int64_t>("vector_bits")
                                  .Arg<cbopt::Buffer>()
                                  .Arg<cbopt::Buffer>()
                                  .Arg<cbopt::Buffer>()
                                  .Arg<cbopt::Buffer>()
                                  .Arg<cbopt::Buffer>()
                                  .Ret<cbopt::Buffer>());
#pragma GCC visibility pop
