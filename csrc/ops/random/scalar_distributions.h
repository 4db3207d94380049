// The distributions with scalar parameters. torch's own templates check their arguments, so the
// errors are torch's, and then call the functors here.
#pragma once

#include <ATen/native/DistributionTemplates.h>
#include <ATen/ops/normal_ops.h>

#include "ops/random/draw.h"
#include "ops/random/takeover.h"

namespace falkor::ops {

// Calls visit with a zero of the tensor's type, which is a plain float.
template <class Visit>
auto with_float_type(const at::TensorBase& tensor, const Visit& visit) {
  switch (tensor.scalar_type()) {
    case at::kDouble: return visit(double{});
    case at::kFloat: return visit(float{});
    case at::kHalf: return visit(at::Half{});
    default: return visit(at::BFloat16{});
  }
}

inline uint64_t largest_integer(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kBool) return 1;
  return UINT64_MAX >> (64 - (8 * tensor.element_size()) + (tensor.is_signed() ? 1 : 0));
}

// Half precision is computed in float32.
template <template <class> class S, class... Parameters>
void draw_floats(const char* op, const at::Tensor& out, const Generator& generator,
                 Parameters... parameters) {
  check_float(op, out);
  if (out.scalar_type() == at::kDouble) return draw(out, generator, S<double>{{}, parameters...});
  draw(out, generator, S<float>{{}, static_cast<float>(parameters)...});
}

template <class>
struct RandomKernel {
  void operator()(at::TensorIteratorBase& iter, const Generator& generator) {
    const at::Tensor& out = iter.output();
    check_real("random_", out);
    const auto exact_integers = [](auto zero) {
      return uint64_t{1} << std::numeric_limits<decltype(zero)>::digits;
    };
    const uint64_t last =
        out.is_floating_point() ? with_float_type(out, exact_integers) : largest_integer(out);
    draw(out, generator, kernels::integers(last + 1, 0));
  }
};

template <class>
struct RandomFromToKernel {
  void operator()(at::TensorIteratorBase& iter, uint64_t range, int64_t lowest,
                  const Generator& generator) {
    draw(iter.output(), generator, kernels::integers(range, lowest));
  }

  // All 64 bits, which for int64 is the keystream itself.
  void operator()(at::TensorIteratorBase& iter, const Generator& generator) {
    const at::ScalarType type = iter.dtype();
    check_dtype("random_ over all 64 bits", iter.output(),
                type == at::kLong || (is_plain_float(type) && type != at::kHalf));
    draw(iter.output(), generator, kernels::integers(0, 0));
  }
};

inline void draw_uniform(const at::Tensor& out, double from, double to,
                         const Generator& generator) {
  const double highest = with_float_type(out, [&](auto zero) {
    using Type = decltype(zero);
    auto below = static_cast<Type>(to);
    if constexpr (sizeof zero == 2) {  // sign and magnitude
      below.x = below > 0 ? below.x - 1 : (below.x | 0x8000) + 1;
    } else {
      below = std::nextafter(below, -std::numeric_limits<Type>::infinity());
    }
    return std::max<double>(below, static_cast<Type>(from));
  });
  draw_floats<kernels::Uniform>("uniform_", out, generator, from, to - from, highest);
}

template <class>
struct UniformKernel {
  void operator()(at::TensorIteratorBase& iter, double from, double to,
                  const Generator& generator) {
    draw_uniform(iter.output(), from, to, generator);
  }
};

template <class>
struct NormalKernel {
  void operator()(const at::Tensor& out, double mean, double std, const Generator& generator) {
    draw_floats<kernels::Normal>("normal_", out, generator, mean, std);
  }
};

template <class>
struct LogNormalKernel {
  void operator()(at::TensorIteratorBase& iter, double mean, double std,
                  const Generator& generator) {
    draw_floats<kernels::LogNormal>("log_normal_", iter.output(), generator, mean, std);
  }
};

template <class>
struct CauchyKernel {
  void operator()(at::TensorIteratorBase& iter, double median, double sigma,
                  const Generator& generator) {
    draw_floats<kernels::Cauchy>("cauchy_", iter.output(), generator, median, sigma);
  }
};

template <class>
struct ExponentialKernel {
  void operator()(at::TensorIteratorBase& iter, double rate, const Generator& generator) {
    draw_floats<kernels::Exponential>("exponential_", iter.output(), generator, 1 / rate);
  }
};

template <class>
struct GeometricKernel {
  void operator()(at::TensorIteratorBase& iter, double p, const Generator& generator) {
    constexpr uint64_t kLargestThatIsADouble = INT64_MAX - 1023;
    const at::Tensor& out = iter.output();
    check_real("geometric_", out);
    check_dtype("geometric_", out, out.scalar_type() != at::kBool);
    const double highest =
        out.is_floating_point()
            ? std::numeric_limits<double>::infinity()
            : static_cast<double>(std::min(largest_integer(out), kLargestThatIsADouble));
    draw(out, generator, kernels::Geometric{{}, -std::log1p(-p), highest});
  }
};

template <class>
struct BernoulliKernel {
  void operator()(const at::Tensor& out, double p, const Generator& generator) {
    check_real("bernoulli_", out);
    draw(out, generator, kernels::Bernoulli{{}, static_cast<int64_t>(std::ceil(p * 0x1p62))});
  }
};

// The templates return early for an empty tensor.
template <class Result>
Result counted(Result&& result, const Generator& generator) {
  if (result.numel() == 0) skip_call(generator);
  return std::forward<Result>(result);
}

template <class Mean, class Std>
at::Tensor normal(Mean mean, Std std, Generator g) {
  return counted(at::native::templates::normal_impl<NormalKernel, void>(mean, std, g), g);
}

// The template writes the noise first, which would destroy a mean or a deviation that lies in
// `out`.
inline at::Tensor apart_from(const at::Tensor& out, const at::Tensor& parameter) {
  return parameter.is_alias_of(out) ? parameter.clone() : parameter;
}

inline double apart_from(const at::Tensor& /*out*/, double parameter) { return parameter; }

template <class Mean, class Std>
at::Tensor& normal_out(Mean mean, Std std, Generator g, at::Tensor& out) {
  return counted(at::native::templates::normal_out_impl<NormalKernel, void>(
                     out, apart_from(out, mean), apart_from(out, std), g),
                 g);
}

inline void register_scalar_distributions(torch::Library& library) {
  namespace checked = at::native::templates;
  using at::Tensor;
  take_over<at::_ops::random_>(
      library, +[](Tensor& self, Generator g) -> Tensor& {
        return counted(checked::random_impl<RandomKernel, void>(self, g), g);
      });
  take_over<at::_ops::random__from>(
      library, +[](Tensor& self, int64_t from, std::optional<int64_t> to, Generator g) -> Tensor& {
        return counted(checked::random_from_to_impl<RandomFromToKernel, void>(self, from, to, g),
                       g);
      });
  take_over<at::_ops::random__to>(
      library, +[](Tensor& self, int64_t to, Generator g) -> Tensor& {
        return counted(checked::random_from_to_impl<RandomFromToKernel, void>(self, 0, to, g), g);
      });
  take_over<at::_ops::uniform_>(
      library, +[](Tensor& self, double from, double to, Generator g) -> Tensor& {
        return counted(checked::uniform_impl_<UniformKernel, void>(self, from, to, g), g);
      });
  take_over<at::_ops::normal_>(
      library, +[](Tensor& self, double mean, double std, Generator g) -> Tensor& {
        return counted(checked::normal_impl_<NormalKernel, void>(self, mean, std, g), g);
      });
  take_over<at::_ops::log_normal_>(
      library, +[](Tensor& self, double mean, double std, Generator g) -> Tensor& {
        return counted(checked::log_normal_impl_<LogNormalKernel, void>(self, mean, std, g), g);
      });
  take_over<at::_ops::cauchy_>(
      library, +[](Tensor& self, double median, double sigma, Generator g) -> Tensor& {
        return counted(checked::cauchy_impl_<CauchyKernel, void>(self, median, sigma, g), g);
      });
  take_over<at::_ops::exponential_>(
      library, +[](Tensor& self, double rate, Generator g) -> Tensor& {
        return counted(checked::exponential_impl_<ExponentialKernel, void>(self, rate, g), g);
      });
  take_over<at::_ops::geometric_>(
      library, +[](Tensor& self, double p, Generator g) -> Tensor& {
        return counted(checked::geometric_impl_<GeometricKernel, void>(self, p, g), g);
      });
  take_over<at::_ops::bernoulli__float>(
      library, +[](Tensor& self, double p, Generator g) -> Tensor& {
        return counted(checked::bernoulli_impl_<BernoulliKernel, void>(self, p, g), g);
      });
  take_over<at::_ops::normal_Tensor_float>(library, normal<const Tensor&, double>);
  take_over<at::_ops::normal_float_Tensor>(library, normal<double, const Tensor&>);
  take_over<at::_ops::normal_Tensor_Tensor>(library, normal<const Tensor&, const Tensor&>);
  take_over<at::_ops::normal_Tensor_float_out>(library, normal_out<const Tensor&, double>);
  take_over<at::_ops::normal_float_Tensor_out>(library, normal_out<double, const Tensor&>);
  take_over<at::_ops::normal_Tensor_Tensor_out>(library, normal_out<const Tensor&, const Tensor&>);
}

}  // namespace falkor::ops
