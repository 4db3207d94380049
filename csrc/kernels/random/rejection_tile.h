// Runs a rejection sampler on the CPU. It packs the elements that are at one stage side by side, so
// that the stage is one vector loop.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/random/draw.h"

namespace falkor::kernels {

template <class S>
class RejectionTile {
 public:
  static constexpr size_t kSize = 512;

  TwoWords bits[kSize];  // the caller fills these before each attempt
  double values[kSize];

  RejectionTile(const Draw& job, size_t begin, size_t end) : end_(end - begin) {
    for (size_t i = 0; i < end_; ++i) {
      job.read_parameters(begin + i, parameters_[i]);
      pending_.add_if(true, i);
    }
  }

  [[nodiscard]] size_t first_pending() const { return first_; }
  [[nodiscard]] size_t end_of_pending() const { return end_; }

  FALKOR_INLINE void attempt_pending(const S& sampler) {
    run_stage(pending_, [sampler](const double* parameters, TwoWords block, double& out) {
      return sampler.triage(parameters, block, out);
    });
    attempt_cases(sampler, std::make_integer_sequence<int, S::kCases>());
    const uint16_t *const first = pending_.items, *const last = first + pending_.size;
    first_ = first == last ? 0 : *std::min_element(first, last);
    end_ = first == last ? 0 : *std::max_element(first, last) + 1;
  }

 private:
  static constexpr size_t kLanes = 8;

  struct List {
    uint16_t items[kSize + 1];
    size_t size = 0;

    FALKOR_INLINE void add_if(bool wanted, size_t item) {
      items[size] = static_cast<uint16_t>(item);
      size += wanted ? 1 : 0;
    }
  };

  template <int... kCase>
  FALKOR_INLINE void attempt_cases([[maybe_unused]] const S& sampler,
                                   std::integer_sequence<int, kCase...> /*cases*/) {
    [[maybe_unused]] const List lists[] = {with_verdict(kCase)..., List{}};
    pending_.size = 0;
    (attempt_case<kCase>(sampler, lists[kCase]), ...);
  }

  [[nodiscard]] FALKOR_INLINE List with_verdict(int verdict) const {
    List list;
    for (size_t slot = 0; slot < pending_.size; ++slot) {
      list.add_if(verdicts_[slot] == verdict, pending_.items[slot]);
    }
    return list;
  }

  template <int kCase>
  FALKOR_INLINE void attempt_case(const S& sampler, const List& list) {
    run_stage(list, [sampler](const double* parameters, TwoWords block, double& out) {
      return sampler.template finish<kCase>(parameters, block, out) ? 1 : 0;
    });
    for (size_t slot = 0; slot < list.size; ++slot) {
      pending_.add_if(verdicts_[slot] == 0, list.items[slot]);
    }
  }

  // Sets each element's value, and leaves the verdicts in the order of the list.
  template <class Stage>
  FALKOR_INLINE void run_stage(const List& list, Stage stage) {
    // The last element fills up the last vector, so that no scalar copy of the stage is needed.
    const size_t slots = ceil_div(list.size, kLanes) * kLanes;
    double parameters[kSize][S::kParameters], outs[kSize];
    TwoWords blocks[kSize];
    for (size_t slot = 0; slot < slots; ++slot) {
      const size_t i = list.items[smaller(slot, list.size - 1)];
      std::copy_n(parameters_[i], S::kParameters, parameters[slot]);
      blocks[slot] = bits[i];
    }
    for (size_t slot = 0; slot < slots; ++slot) {
      const TwoWords& block = blocks[slot];
      double out = 0;
      verdicts_[slot] =
          stage(parameters[slot],
                {{block.first.low, block.first.high}, {block.second.low, block.second.high}}, out);
      outs[slot] = out;
    }
    for (size_t slot = 0; slot < list.size; ++slot) values[list.items[slot]] = outs[slot];
  }

  double parameters_[kSize][S::kParameters];
  int verdicts_[kSize];
  List pending_;
  size_t first_ = 0;
  size_t end_;
};

}  // namespace falkor::kernels
