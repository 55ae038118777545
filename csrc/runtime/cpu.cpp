// On a CPU the steps run in a loop, on a cloud's exact rows.

#include "cpu_steps.h"
#include "threads.h"

namespace sg::runtime {
namespace {

// Only the kernels are compiled for these instructions.
void check_processor() {
#if defined(SG_NEEDS_AVX2) || defined(SG_NEEDS_AVX512)
  bool able = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi");
#ifdef SG_NEEDS_AVX512
  able = able && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq");
#endif
  if (!able) fail(SG_WRONG_DEVICE, "this library was built for a newer processor: build it with a lower SPCONV_GS_CPU");
#endif
}

class CpuContext : public Context {
 public:
  CpuContext(const Interface& interface, const std::vector<Step>& steps, size_t maps, int threads)
      : steps_(steps),
        state_{Memory(interface.working_bytes), std::vector<Grid>(interface.levels.size()), std::vector<Map>(maps),
               std::vector<Map>(interface.levels.size())},
        threads_(threads) {}

  void run(const Call& call) override {
    state_.call = &call, state_.pool = threads_.pool();
    for (const Step& step : steps_) step(state_);
  }

 private:
  const std::vector<Step>& steps_;
  State state_;
  Threads threads_;
};

class CpuProgram : public Program {
 public:
  CpuProgram(const Interface& interface, File file) : interface_(interface), file_(std::move(file)) {
    check_processor();
    StepReader reader(interface);
    for (Record& record : file_.records) {
      steps_.push_back(reader.read(record));
      record.finish();
    }
    maps_ = reader.maps();
  }

  std::unique_ptr<Context> context(int threads) const override {
    return std::make_unique<CpuContext>(interface_, steps_, maps_, threads);
  }

 private:
  const Interface& interface_;
  // It holds the weights.
  File file_;
  std::vector<Step> steps_;
  size_t maps_;
};

}  // namespace

std::unique_ptr<Program> cpu_program(const Interface& interface, File file) {
  return std::make_unique<CpuProgram>(interface, std::move(file));
}

}  // namespace sg::runtime
