// The CPU kernels against plain loops, with no Python, so that they can run under an emulator.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "api.h"

namespace {

constexpr int64_t kRows = 150, kPitch = 256, kOffsets = 9;
const sg_pool kSerial{nullptr, nullptr, 1};

void require(bool holds, const char* what) {
  if (!holds) {
    std::printf("wrong: %s\n", what);
    std::exit(1);
  }
}

void require_close(const std::vector<float>& got, const std::vector<double>& want, const char* what) {
  for (size_t n = 0; n < got.size(); n++) require(std::fabs(got[n] - want[n]) < 1e-4, what);
}

std::vector<float> random_values(int64_t count) {
  static std::mt19937 generator;
  std::vector<float> values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(generator);
  return values;
}

std::vector<int32_t> searched_entries() {
  std::vector<int32_t> coords, entries(kOffsets * kPitch);
  for (int32_t row = 0; row < kRows; row++) coords.insert(coords.end(), {0, row * 7 % 360 / 40, row * 7 % 360 % 40});
  const sg_coords rows{coords.data(), kRows, 2, 0};
  const sg_box box{{0, 0, 0}, {1, 9, 40}};
  const sg_window window{{3, 3}, {1, 1}, {1, 1}, {1, 1}, 1};
  sg_sites* sites;
  sg_found* found;
  sg_pairs pairs;
  require(!sg_sites_index(&rows, &box, &sites) &&
              !sg_sites_search(&kSerial, sites, sites, &rows, &window, 1, &pairs, &found) &&
              !sg_list_entries(&kSerial, &pairs, entries.data()),
          "search");
  sg_found_free(found);
  sg_sites_free(sites);
  for (int64_t offset = 0; offset < kOffsets; offset++) {
    for (int64_t row = 0; row < kPitch; row++) {
      int32_t want = -1;
      for (int32_t other = 0; row < kRows && other < kRows; other++) {
        if (coords[3 * other + 1] == coords[3 * row + 1] + offset / 3 - 1 &&
            coords[3 * other + 2] == coords[3 * row + 2] + offset % 3 - 1)
          want = other;
      }
      require(entries[offset * kPitch + row] == want, "an entry");
    }
  }
  return entries;
}

void check_products(const std::vector<int32_t>& entries, const sg_pairs& pairs, const sg_channels& channels) {
  const auto [groups, in_channels, out_channels] = channels;
  const int64_t ins = groups * in_channels, outs = groups * out_channels;
  const auto x = random_values(kRows * ins), g = random_values(kRows * outs),
             w = random_values(outs * kOffsets * in_channels);
  std::vector<double> want_y(g.size()), want_dx(x.size()), want_dw(w.size());
  for (int64_t offset = 0; offset < kOffsets; offset++) {
    for (int64_t row = 0; row < kRows; row++) {
      const int64_t source = entries[offset * kPitch + row];
      for (int64_t out = 0; source >= 0 && out < outs; out++) {
        for (int64_t k = 0; k < in_channels; k++) {
          const int64_t at_x = source * ins + out / out_channels * in_channels + k,
                        at_w = (out * kOffsets + offset) * in_channels + k;
          want_y[row * outs + out] += double{x[at_x]} * w[at_w];
          want_dx[at_x] += double{g[row * outs + out]} * w[at_w];
          want_dw[at_w] += double{g[row * outs + out]} * x[at_x];
        }
      }
    }
  }
  std::vector<float> y(g.size()), dx(x.size()), dw(w.size());
  const sg_epilogue none{};
  const sg_weight weight{w.data(), {kOffsets * in_channels, in_channels, 1}};
  const sg_channels back{groups, out_channels, in_channels};
  require(!sg_conv(&kSerial, &pairs, &channels, x.data(), &weight, 0, 0, 0, kOffsets, &none, y.data()), "conv");
  require(!sg_conv(&kSerial, &pairs, &back, g.data(), &weight, 1, 1, 0, kOffsets, &none, dx.data()), "conv");
  require(!sg_wgrad(&kSerial, &pairs, &channels, x.data(), kRows, g.data(), kRows, 0, dw.data()), "wgrad");
  require_close(y, want_y, "the output");
  require_close(dx, want_dx, "the input gradient");
  require_close(dw, want_dw, "the weight gradient");
  if (in_channels * out_channels > 1) return;
  std::vector<float> by_offset(w.size());
  for (size_t n = 0; n < w.size(); n++) by_offset[n % kOffsets * groups + n / kOffsets] = w[n];
  require(!sg_weighted_sum(&kSerial, &pairs, groups, x.data(), by_offset.data(), nullptr, &none, y.data()),
          "depthwise");
  require_close(y, want_y, "the depthwise output");
}

void check_activations(int64_t channels) {
  const auto x = random_values(kRows * channels), residual = random_values(kRows * channels);
  const std::vector<float> scale(channels, 8), bias = random_values(channels);
  std::vector<float> y(x.size());
  std::vector<double> want(x.size());
  for (const int activation : {SG_GELU, SG_SILU}) {
    for (size_t n = 0; n < x.size(); n++) {
      const double sum = 8.0 * x[n] + bias[n % channels] + residual[n];
      want[n] = activation == SG_GELU ? sum * std::erfc(-sum / std::sqrt(2)) / 2 : sum / (1 + std::exp(-sum));
    }
    const sg_epilogue epilogue{scale.data(), bias.data(), residual.data(), activation, 0};
    require(!sg_elementwise(&kSerial, kRows, channels, x.data(), &epilogue, y.data()), "elementwise");
    require_close(y, want, "an activation");
  }
}

}  // namespace

int main() {
  const std::vector<int32_t> entries = searched_entries();
  std::vector<int64_t> starts(kOffsets * 2 + 1);
  sg_count_pairs(&kSerial, entries.data(), kOffsets, 2, starts.data());
  std::vector<int32_t> sources(starts.back()), targets(starts.back());
  const sg_pairs pairs{sources.data(), targets.data(), starts.data(), kOffsets, 2, kRows};
  sg_list_pairs(&kSerial, entries.data(), &pairs);
  for (const sg_channels& channels :
       {sg_channels{1, 3, 4}, {1, 19, 8}, {1, 9, 12}, {2, 33, 48}, {1, 64, 70}, {21, 1, 1}}) {
    check_products(entries, pairs, channels);
  }
  for (const int64_t channels : {1, 6, 19}) check_activations(channels);
  std::printf("right with %d lanes\n", sg_lanes());
}
