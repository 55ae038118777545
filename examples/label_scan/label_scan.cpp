// Labels a KITTI scan with a U-Net that export_unet.py wrote, and writes one uint32 for each point, as SemanticKITTI
// has.
//
// The buffers lie on the host, which serves a file for a GPU too.
#include <spconv_gs.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <string>
#include <vector>

namespace {

// x, y, z and the remission.
constexpr int kColumns = 4;

[[noreturn]] void stop(const std::string& message) {
  std::cerr << "error: " << message << "\n";
  std::exit(1);
}

void check(sg_status status) {
  if (status != SG_OK) stop(sg_last_error());
}

std::vector<float> read_scan(const std::string& path) {
  std::error_code error;
  const auto bytes = std::filesystem::file_size(path, error);
  if (error) stop("cannot read " + path + ": " + error.message());
  if (bytes % (kColumns * sizeof(float))) stop(path + " does not hold whole points of four float32");
  std::vector<float> points(bytes / sizeof(float));
  if (!std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(points.data()), bytes))
    stop("cannot read " + path);
  return points;
}

int output_named(const sg_description& model, const std::string& name, sg_dtype dtype) {
  for (int at = 0; at < model.output_count; at++)
    if (model.outputs[at].name == name && model.outputs[at].dtype == dtype) return at;
  stop("the model has no output `" + name + "` of the type that export_unet.py gives it");
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 4) stop("usage: label_scan MODEL.sg SCAN.bin OUT.label");
  const std::vector<float> points = read_scan(arguments[2]);
  std::vector<uint32_t> labels(points.size() / kColumns);

  sg_plan* plan;
  sg_context* context;
  check(sg_plan_load(arguments[1], /*device=*/0, &plan));
  check(sg_context_create(plan, /*threads=*/0, &context));
  const sg_description& model = *sg_plan_describe(plan);
  if (model.input_count != 1 || model.inputs[0].shape[1] != kColumns)
    stop("the model does not take points of 4 columns");

  const int of_logits = output_named(model, "logits", SG_FLOAT32),
            of_rows = output_named(model, "point_rows", SG_INT32);
  std::vector<float> logits(model.outputs[of_logits].bytes / sizeof(float));
  std::vector<int32_t> rows(model.outputs[of_rows].bytes / sizeof(int32_t));
  std::vector<void*> outputs(model.output_count, nullptr);
  outputs[of_logits] = logits.data(), outputs[of_rows] = rows.data();
  const void* inputs[] = {points.data()};

  const auto start = std::chrono::steady_clock::now();
  check(sg_context_run(context, labels.size(), inputs, outputs.data(), /*stream=*/nullptr));
  check(sg_context_wait(context));
  const std::chrono::duration<double, std::milli> taken = std::chrono::steady_clock::now() - start;

  const int64_t classes = model.outputs[of_logits].shape[1];
  std::map<uint32_t, size_t> counts;
  for (size_t point = 0; point < labels.size(); point++) {
    // A point outside the voxelizer's range has no row, and stays unlabelled.
    if (rows[point] >= 0) {
      const float* scores = &logits[rows[point] * classes];
      labels[point] = std::max_element(scores, scores + classes) - scores;
    }
    counts[labels[point]]++;
  }
  std::ofstream file(arguments[3], std::ios::binary);
  if (!file.write(reinterpret_cast<const char*>(labels.data()), labels.size() * sizeof(uint32_t)).flush())
    stop(std::string("cannot write ") + arguments[3]);

  std::cout << labels.size() << " points in " << sg_context_rows(context, model.outputs[of_logits].level)
            << " voxels took " << taken.count() << " ms\n";
  for (const auto& [label, number] : counts) std::cout << "  class " << label << ": " << number << " points\n";
  sg_context_free(context);
  sg_plan_free(plan);
}
