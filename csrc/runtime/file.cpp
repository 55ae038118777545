#include "file.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <system_error>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(void*) == 8, "it needs 64 bits, little-endian");

namespace sg::runtime {
namespace {

constexpr std::string_view kMagic = "SPCONVGS";
constexpr uint32_t kVersion = 1;

struct Header {
  char magic[8];
  // The checksum covers all that follows it.
  uint32_t version, checksum;
  int64_t size, words, data;
};

// zlib's CRC-32, of 16 bytes at a time.
uint32_t checksum_of(std::string_view bytes) {
  constexpr int kAtOnce = 16;
  static const auto tables = [] {
    std::array<std::array<uint32_t, 256>, kAtOnce> made;
    for (uint32_t byte = 0; byte < 256; byte++) {
      uint32_t sum = byte;
      for (auto& table : made) {
        for (int bit = 0; bit < 8; bit++) sum = sum >> 1 ^ (sum & 1) * 0xEDB88320u;
        table[byte] = sum;
      }
    }
    return made;
  }();
  uint32_t sum = ~0u;
  for (; bytes.size() >= kAtOnce; bytes.remove_prefix(kAtOnce)) {
    uint64_t halves[2];
    std::memcpy(halves, bytes.data(), kAtOnce);
    halves[0] ^= sum;
    sum = 0;
#pragma GCC unroll 16
    for (int at = 0; at < kAtOnce; at++) sum ^= tables[at][uint8_t(halves[1 - at / 8] >> (56 - at % 8 * 8))];
  }
  for (const char byte : bytes) sum = sum >> 8 ^ tables[0][uint8_t(sum ^ byte)];
  return ~sum;
}

// From a file's first bytes alone, so that a large file of another kind is not read.
Header checked_header(std::string_view start, int64_t size) {
  if (start.substr(0, kMagic.size()) != kMagic.substr(0, start.size()))
    fail(SG_DAMAGED_FILE, "this is not a file that spconv_gs.export wrote");
  if (start.size() < sizeof(Header)) fail(SG_DAMAGED_FILE, "the file is cut short: it has only ", size, " bytes");
  Header header;
  std::memcpy(&header, start.data(), sizeof header);
  if (header.version > kVersion)
    fail(SG_NEWER_FORMAT, "the file has format ", header.version, ", and this runtime reads up to format ", kVersion);
  expect(header.version > 0, "it has no format");
  if (size != header.size)
    fail(SG_DAMAGED_FILE, "the file is ", size < header.size ? "cut short" : "too long", ": it has ", size,
         " bytes, and should have ", header.size);
  return header;
}

}  // namespace

Memory::Memory(int64_t size) {
  constexpr int64_t kLine = 64, kHugePage = 1 << 21;
  const int64_t alignment = size < kHugePage ? kLine : kHugePage;
  block_.reset(std::calloc(size + alignment, 1));
  if (!block_) fail(SG_OUT_OF_MEMORY, "there is no memory for ", size, " bytes");
  data_ = static_cast<char*>(block_.get()) + -reinterpret_cast<uintptr_t>(block_.get()) % alignment;
#ifdef MADV_HUGEPAGE
  if (size >= kHugePage) madvise(data_, size / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

int64_t Record::word() {
  expect(next_ < end_, "a record is too short");
  return *next_++;
}

int64_t Record::between(int64_t least, int64_t most) {
  const int64_t value = word();
  if (value < least || value > most)
    fail(SG_DAMAGED_FILE, "the file is malformed: a record of kind ", int64_t(kind), " has ", value,
         " in place of a number from ", least, " to ", most);
  return value;
}

double Record::real() {
  const int64_t bits = word();
  double value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

std::string_view Record::bytes() {
  const int64_t start = between(0, data_.size());
  return data_.substr(start, between(0, data_.size() - start));
}

const float* Record::floats(int64_t count) {
  const std::string_view held = bytes();
  if (held.empty()) return nullptr;
  expect(int64_t(held.size()) == product(count, sizeof(float)), "a constant has the wrong size");
  expect(reinterpret_cast<uintptr_t>(held.data()) % sizeof(float) == 0, "a constant is not aligned");
  return reinterpret_cast<const float*>(held.data());
}

File File::read(const char* path) {
  const auto check = [=](bool succeeded) {
    if (!succeeded) fail(SG_UNREADABLE_FILE, "cannot read ", path, ": ", std::generic_category().message(errno));
  };
  struct stat facts;
  check(stat(path, &facts) == 0);
  if (!S_ISREG(facts.st_mode)) fail(SG_UNREADABLE_FILE, "cannot read ", path, ": it is not a regular file");
  const auto close = [](FILE* opened) { std::fclose(opened); };
  const std::unique_ptr<FILE, decltype(close)> file(std::fopen(path, "rbe"), close);
  check(file != nullptr);
  char start[sizeof(Header)];
  const size_t started = std::fread(start, 1, sizeof start, file.get());
  check(!std::ferror(file.get()));
  checked_header({start, started}, facts.st_size);
  Memory memory(facts.st_size);
  std::rewind(file.get());
  const size_t size = std::fread(memory.data(), 1, facts.st_size, file.get());
  check(!std::ferror(file.get()));
  return File(std::move(memory), size);
}

File File::copy(const void* bytes, size_t size) {
  checked_header({static_cast<const char*>(bytes), size}, size);
  Memory memory(size);
  std::memcpy(memory.data(), bytes, size);
  return File(std::move(memory), size);
}

File::File(Memory memory, int64_t size) : memory_(std::move(memory)) {
  const std::string_view bytes(memory_.data(), size);
  const Header header = checked_header(bytes, size);
  if (checksum_of(bytes.substr(offsetof(Header, size))) != header.checksum)
    fail(SG_DAMAGED_FILE, "the file is damaged: its checksum does not match");
  expect(header.data >= int64_t(sizeof header) && header.data <= size, "its data lies outside it");
  expect(header.words >= 0 && header.words <= (header.data - int64_t(sizeof header)) / 8, "its records overrun");
  const int64_t* words = reinterpret_cast<const int64_t*>(bytes.data() + sizeof header);
  for (int64_t at = 0; at < header.words; at += 2 + words[at + 1]) {
    expect(at + 2 <= header.words && words[at + 1] >= 0 && words[at + 1] <= header.words - at - 2, "a record overruns");
    records.emplace_back(Kind(words[at]), words + at + 2, words[at + 1], bytes.substr(header.data));
  }
}

}  // namespace sg::runtime
