// Runs the kernels with no torch, on requests from driver.py. With CUDA_SHIM they are the GPU's.
#include <map>
#include <string>

#include "kernels/masking/derive_keys.h"
#include "kernels/masking/mask_sum.h"
#include "kernels/masking/mask_update.h"
#include "kernels/random/cipher.h"
#include "kernels/random/draw.h"
#include "pipe.h"

#ifdef CUDA_SHIM
#include "kernels/cuda/mask_sum_task.cuh"
#endif

namespace {

using namespace falkor;           // NOLINT(google-build-using-namespace)
using namespace falkor::kernels;  // NOLINT(google-build-using-namespace)
using namespace pipe_io;          // NOLINT(google-build-using-namespace)

#ifdef CUDA_SHIM
Gpu device() { return {shim::only_stream()}; }
#else
Cpu device() { return {3}; }
#endif

struct StreamBytes {
  std::vector<uint8_t> keys = read_blob(), ivs = read_blob();

  [[nodiscard]] aes::Streams streams() const {
    return {keys.data(), ivs.data(), ivs.size() / aes::kBlockBytes};
  }
};

struct MaskSumRequest {
  StreamBytes inputs;
  std::vector<uint64_t> out = read_blob<uint64_t>();
  MaskSum job{inputs.streams(),
              read_integer(),
              {out.data(), out.size()},
              static_cast<Write>(read_integer())};
};

void serve_mask_sum() {
  const MaskSumRequest request;
  mask_sum(device(), request.job);
  write_blob(request.out);
}

void serve_derive_keys() {
  const auto secrets = read_blob(), salts = read_blob();
  const size_t count = secrets.size() / kSecretBytes;
  std::vector<uint8_t> keys(count * aes::kKeyBytes), ivs(count * aes::kBlockBytes);
  derive_keys(device(),
              {secrets.data(), salts.data(), read_integer(), count, keys.data(), ivs.data()});
  write_blob(keys);
  write_blob(ivs);
}

void serve_fold() {
  const auto words = read_blob<uint64_t>();
  auto total = read_blob<uint64_t>();
  std::vector<Checksums> checksums(1);
  fold(device(), {{words.data(), words.size()}, read_integer(), checksums.data(), total.data()});
  write_blob(checksums);
  write_blob(total);
}

void serve_mask_update() {
  const StreamBytes masks;
  const uint64_t weight = read_integer();
  const auto bits = static_cast<int>(read_integer());
  const Encoder encoder(weight, bits, read_integer());
  const PairEncoder pair_encoder{weight, bits, read_integer(),
                                 static_cast<uint32_t>(read_integer())};
  const uint64_t first = read_integer();
  auto words = read_blob<uint64_t>();
  std::vector<std::vector<uint8_t>> tensors(read_integer());
  std::vector<std::vector<uint8_t>> starts;
  Segments segments;
  for (auto& tensor : tensors) {
    tensor = read_blob();  // empty if the numbers already lie in their place in `words`
    const size_t position = payload_words(segments);
    void* data = tensor.empty() ? static_cast<void*>(&words[position]) : tensor.data();
    segments.push_back(
        {data, static_cast<Format>(read_integer()), position, read_integer(), read_integer() != 0});
    if (!starts.emplace_back(read_blob()).empty()) segments.back().start = starts.back().data();
  }
  std::vector<uint32_t> refused(tensors.size());
  std::vector<Checksums> checksums(1);
  mask_update(device(), {segments,
                         encoder,
                         pair_encoder,
                         masks.streams(),
                         first,
                         {words.data(), words.size()},
                         checksums.data(),
                         refused.data()});
  write_blob(words);
  write_blob(checksums);
  write_blob(refused);
}

// The data is processed where it lies, `skipped` bytes into its allocation.
void serve_aes_ctr() {
  const auto key = read_blob(), iv = read_blob();
  auto data = read_blob();
  const size_t skipped = read_integer();
  aes_ctr(device(), {{key.data(), key.size()},
                     aes::Counter::from_iv(iv.data()),
                     {data.data() + skipped, data.data() + skipped},
                     data.size() - skipped});
  write_blob(data);
}

void serve_legacy_cipher() {
  const auto key = read_blob(), in = read_blob();
  std::vector<uint8_t> out(read_integer());
  legacy_cipher(device(), {{key.data(), key.size()},
                           static_cast<LegacyMode>(read_integer()),
                           {in.data(), out.data()},
                           in.size(),
                           out.size()});
  write_blob(out);
}

template <class Real>
Sampler make_sampler(const std::string& name, const std::vector<double>& p) {
  const auto a = static_cast<Real>(p.at(0)), b = static_cast<Real>(p.at(1));
  const std::map<std::string, Sampler> samplers = {
      {"bernoulli", Bernoulli{{}, static_cast<int64_t>(std::fmod(p[0], 1) * 0x1p62)}},
      {"geometric", Geometric{{}, p[0], p[1]}},
      {"uniform", Uniform<Real>{{}, a, b, a + b}},
      {"normal", Normal<Real>{{}, a, b}},
      {"log_normal", LogNormal<Real>{{}, a, b}},
      {"cauchy", Cauchy<Real>{{}, a, b}},
      {"exponential", Exponential<Real>{{}, a}},
      {"bernoulli_each", BernoulliEach{}},
      {"poisson", Poisson{}},
      {"binomial", Binomial{}},
      {"gamma", Gamma<false>{{}, p[0]}},
  };
  return samplers.at(name);
}

void serve_draw() {
  const auto call = read_blob<Call>().at(0);
  const auto name = read_blob<char>();
  const auto scalars = read_blob<double>();
  const uint64_t range = read_integer();
  auto first = read_blob<double>(), second = read_blob<double>();
  auto out = read_blob();
  const auto format = static_cast<Format>(read_integer());
  const Sampler sampler = name.empty() ? integers(range, static_cast<int64_t>(scalars.at(0)))
                          : format == Format::kFloat64
                              ? make_sampler<double>({name.begin(), name.end()}, scalars)
                              : make_sampler<float>({name.begin(), name.end()}, scalars);
  draw(device(), call, sampler,
       {{out.data(), format},
        read_integer(),
        {{first.data(), Format::kFloat64}, {second.data(), Format::kFloat64}}});
  write_blob(out);
}

// What chosen bits become, which no key could be found to produce.
void serve_edges() {
  std::vector<float> values;
  for (const TwoWords bits : read_blob<TwoWords>()) {
    float normal[2];
    Normal<float>{{}, 0, 1}(bits, normal);
    values.insert(values.end(), {normal[0], normal[1], exponential<float>(bits.first)});
  }
  write_blob(values);
}

void serve_elementary() {
  std::vector<double> values;
  for (const double x : read_blob<double>()) {
    const auto narrow = static_cast<float>(x);
    values.insert(values.end(),
                  {elementary::exp(x), elementary::log(fabs(x)), elementary::log1p(fabs(x)),
                   elementary::exp(narrow), static_cast<float>(Float16(narrow)),
                   static_cast<float>(BFloat16(narrow))});
  }
  write_blob(values);
}

#ifdef CUDA_SHIM
void serve_card() {
  shim::processors = read_integer();
  shim::shared_bytes_per_block = read_integer();
}

void serve_plan() {
  const cuda::Card card{shim::processors, shim::shared_bytes_per_block};
  const uint64_t streams = read_integer();
  const cuda::Plan plan = cuda::plan_mask_sum(card, streams, read_integer());
  write_blob<uint64_t>(
      {plan.rows, plan.tables, plan.blocks, plan.split, plan.single_writer ? 1U : 0U});
}

void serve_chosen_kernel() {
  const MaskSumRequest request;
  const cuda::Card card{shim::processors, shim::shared_bytes_per_block};
  const uint64_t streams = request.job.streams.count, blocks = cuda::aes_blocks(request.job);
  const auto rows = static_cast<uint32_t>(read_integer());
  cuda::Plan plan = rows == 0 ? cuda::plan_narrow(card, streams, blocks).plan
                              : cuda::plan_wide(card, streams, blocks, rows).plan;
  plan.tables = cuda::plan_mask_sum(card, streams, blocks).tables;
  cuda::run_plan(device(), request.job, plan);
  if (shim::left_data_in_shared_memory(size_t{plan.tables} * aes::kTableBytes)) std::abort();
  write_blob(request.out);
}
#else
void serve_backend() {
  const std::string name = aes::backend().name;
  write_blob<char>({name.begin(), name.end()});
}
#endif

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): the test then fails, with its message
  const std::map<std::string, void (*)()> commands = {
      {"mask_sum", serve_mask_sum},
      {"derive_keys", serve_derive_keys},
      {"fold", serve_fold},
      {"aes_ctr", serve_aes_ctr},
      {"legacy_cipher", serve_legacy_cipher},
      {"draw", serve_draw},
      {"edges", serve_edges},
      {"elementary", serve_elementary},
      {"mask_update", serve_mask_update},
#ifdef CUDA_SHIM
      {"card", serve_card},
      {"plan", serve_plan},
      {"chosen_kernel", serve_chosen_kernel},
#else
      {"backend", serve_backend},
#endif
  };
  for (;;) {
    const auto name = read_blob<char>();
    commands.at({name.begin(), name.end()})();
  }
}
