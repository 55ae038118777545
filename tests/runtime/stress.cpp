// Uses the runtime hard, for a build under the sanitizers.
//
//   stress fuzz COUNT SEED FILE...   loads and runs damaged copies, most of them with a matching checksum
//   stress runs COUNT FILE           runs clouds of changing size, in two contexts at once, and watches the memory
#include <malloc.h>
#include <spconv_gs.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <map>
#include <random>
#include <string>
#include <thread>
#include <vector>

extern "C" size_t __sanitizer_get_current_allocated_bytes() __attribute__((weak));

namespace {

using Random = std::mt19937_64;
constexpr size_t kHeaderWords = 5, kMostBytes = 1 << 22;

void require(bool holds, const char* what) {
  if (!holds) std::fprintf(stderr, "%s (%s)\n", what, sg_last_error()), std::abort();
}

std::string read(const char* path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Buffers of exactly the sizes that the plan names, so that any access beyond them shows.
sg_status run(const sg_description& model, sg_context* context, Random& random, bool wild) {
  const int64_t rows = 1 + random() % std::min<int64_t>(model.capacities[0], 150);
  std::vector<std::vector<uint32_t>> buffers;
  std::vector<void*> inputs, outputs;
  for (const sg_tensor* input = model.inputs; input < model.inputs + model.input_count; input++) {
    const size_t row_bytes = input->bytes / input->shape[0];
    if (row_bytes * rows > kMostBytes) return SG_OUT_OF_MEMORY;
    auto& words = buffers.emplace_back((row_bytes * rows + 3) / 4);
    for (size_t at = 0, width = std::max<size_t>(row_bytes / 4, 1), step = 1 + 2 * (random() % 3); at < words.size();
         at++) {
      const float real = random() % 4000 / 1000.0f;
      // Distinct sites in a small box of sample 0.
      const size_t site = at / width * step, column = at % width;
      words[at] = column == 0 ? 0 : column == 1 ? site % 8 : column == 2 ? site / 8 % 16 : site / 128 % 8;
      if (input->dtype != SG_INT32) std::memcpy(&words[at], &real, 4);
    }
    for (int left = wild ? 3 : 0; left > 0; left--)
      words[random() % words.size()] = random() % 2 ? random() : 0x80000000 - random() % 2;
    inputs.push_back(words.data());
  }
  for (const sg_tensor* output = model.outputs; output < model.outputs + model.output_count; output++)
    outputs.push_back(output->bytes > kMostBytes ? nullptr : buffers.emplace_back((output->bytes + 3) / 4).data());
  const sg_status status = sg_context_run(context, rows, inputs.data(), outputs.data(), nullptr);
  require(sg_context_wait(context) == SG_OK, "waiting failed");
  require((sg_context_rows(context, 0) >= 0) == (status == SG_OK), "the rows do not follow the status");
  return status;
}

void seal(std::string& file) {
  static const auto table = [] {
    std::vector<uint32_t> made(256);
    for (uint32_t byte = 0; byte < 256; byte++) {
      made[byte] = byte;
      for (int bit = 0; bit < 8; bit++) made[byte] = made[byte] >> 1 ^ (made[byte] & 1) * 0xEDB88320;
    }
    return made;
  }();
  uint32_t sum = ~0u;
  for (size_t at = 16; at < file.size(); at++) sum = sum >> 8 ^ table[uint8_t(sum ^ file[at])];
  sum = ~sum;
  std::memcpy(&file[12], &sum, 4);
}

void damage_records(std::string& file, Random& random) {
  static const int64_t kEdges[] = {0,       1,       -1,        2,         3,         127,       128,      8192,
                                   1 << 20, 1 << 30, INT32_MAX, INT32_MIN, 1ll << 48, INT64_MAX, INT64_MIN};
  auto* words = reinterpret_cast<int64_t*>(file.data());
  const size_t end = kHeaderWords + words[3];
  std::vector<size_t> starts;
  for (size_t at = kHeaderWords; at < end; at += 2 + words[at + 1]) starts.push_back(at);
  starts.push_back(end);
  if (random() % 8 == 0) {
    const size_t first = random() % (starts.size() - 2), last = first + 1 + random() % (starts.size() - 2 - first);
    std::rotate(words + starts[first], words + starts[last], words + starts[last + 1]);
    return;
  }
  for (int left = 1 + random() % 2; left > 0; left--) {
    int64_t& word = words[2 + random() % (end - 2)];
    const uint64_t choices[] = {uint64_t(kEdges[random() % std::size(kEdges)]), word + random() % 5 - 2,
                                word ^ uint64_t{1} << random() % 64, uint64_t(words[2 + random() % (end - 2)])};
    word = choices[random() % std::size(choices)];
  }
}

void fuzz(int count, Random random, const std::vector<std::string>& files) {
  std::map<std::string, int> outcomes;
  for (int turn = 0; turn < count; turn++) {
    std::string file = files[turn % files.size()];
    const bool sealed = random() % 10;
    if (sealed) {
      damage_records(file, random), seal(file);
    } else if (random() % 2) {
      file.resize(random() % 2 ? random() % 64 : random() % file.size());
    } else {
      file[random() % 2 ? random() % 40 : random() % file.size()] ^= 1 + random() % 255;
    }
    sg_plan* plan;
    sg_context* context = nullptr;
    sg_status status = sg_plan_from_memory(file.data(), file.size(), 0, &plan);
    require(sealed || status == SG_DAMAGED_FILE || status == SG_NEWER_FORMAT, "plain damage went unnoticed");
    require((status == SG_OK) == (plan != nullptr), "the plan does not follow the status");
    if (plan) status = sg_context_create(plan, 1, &context);
    if (context) status = run(*sg_plan_describe(plan), context, random, random() % 4 == 0);
    require(status == SG_OK || *sg_last_error(), "a failure has no message");
    outcomes[!plan ? "refused" : status ? "failed" : "ran"]++;
    sg_plan_free(plan);
    sg_context_free(context);
  }
  for (const auto& [outcome, number] : outcomes) std::printf("%s %d\n", outcome.c_str(), number);
}

size_t allocated() {
  if (__sanitizer_get_current_allocated_bytes) return __sanitizer_get_current_allocated_bytes();
  return mallinfo2().uordblks + mallinfo2().hblkhd;
}

void runs(int count, const char* path) {
  sg_plan* plan;
  sg_context* contexts[2];
  require(sg_plan_load(path, 0, &plan) == SG_OK, "loading failed");
  for (int at : {0, 1}) require(sg_context_create(plan, 1 + at, &contexts[at]) == SG_OK, "a context failed");
  for (int part = 0; part < 10; part++) {
    const auto work = [&](int at) {
      Random random(2 * part + at);
      for (int turn = 0; turn < count / 20; turn++) {
        const bool wild = turn % 10 == 3;
        const sg_status status = run(*sg_plan_describe(plan), contexts[at], random, wild);
        require(status == SG_OK || status == SG_NO_VOXELS || (wild && status > SG_NO_VOXELS), "a run failed");
      }
    };
    std::thread other(work, 1);
    work(0);
    other.join();
    std::printf("%zu\n", allocated());
  }
  sg_plan_free(plan);
  for (sg_context* context : contexts) sg_context_free(context);
}

}  // namespace

int main(int count, char** arguments) {
  if (!std::strcmp(arguments[1], "runs")) return runs(std::atoi(arguments[2]), arguments[3]), 0;
  std::vector<std::string> files;
  std::transform(arguments + 4, arguments + count, std::back_inserter(files), read);
  fuzz(std::atoi(arguments[2]), Random(std::atoi(arguments[3])), files);
}
