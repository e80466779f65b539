#include "pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <vector>

#include "memory.h"

namespace npu {
namespace {

constexpr size_t kTile = 2 << 20;
constexpr size_t kSmallestMapping = 64 << 10;

char* map_privately(char* at, size_t bytes, int file = -1) {
  const int flags =
      MAP_PRIVATE | MAP_NORESERVE | (at ? MAP_FIXED : 0) | (file < 0 ? MAP_ANONYMOUS : 0);
  void* mapped = mmap(at, bytes, PROT_READ | PROT_WRITE, flags, file, 0);
  TORCH_CHECK(mapped != MAP_FAILED, "The host cannot map ", bytes, " bytes: ", strerror(errno));
  return static_cast<char*>(mapped);
}

int poison_tile() {
  const int file = memfd_create("npu-poison", MFD_CLOEXEC);
  const std::vector<unsigned char> poison(kTile, kPoison);
  TORCH_CHECK(write(file, poison.data(), kTile) == static_cast<ssize_t>(kTile), strerror(errno));
  return file;
}

struct Mapping {
  char* start;
  size_t bytes;
  ~Mapping() { munmap(start, bytes); }
};

}  // namespace

c10::DataPtr blank_pages(size_t bytes) {
  if (bytes < kSmallestMapping) {
    void* data = std::calloc(bytes, 1);
    return {data, data, std::free, c10::kCPU};
  }
  char* start = map_privately(nullptr, bytes);
  return {start, new Mapping{start, bytes},
          [](void* mapping) { delete static_cast<Mapping*>(mapping); }, c10::kCPU};
}

c10::DataPtr poisoned_pages(size_t bytes) {
  static const int tile = poison_tile();
  bytes = (bytes + kTile - 1) / kTile * kTile;
  c10::DataPtr pages = blank_pages(bytes);
  char* start = static_cast<char*>(pages.get());
  for (size_t offset = 0; offset < bytes; offset += kTile) {
    map_privately(start + offset, kTile, tile);
  }
  return pages;
}

bool zero_pages(const at::Tensor& tensor) {
  const size_t bytes = tensor.nbytes();
  if (bytes < kLargeBuffer || !tensor.is_contiguous()) return false;
  char* start = static_cast<char*>(tensor.data_ptr());
  const size_t page = getpagesize();
  const size_t head = -reinterpret_cast<uintptr_t>(start) % page;
  const size_t whole = (bytes - head) / page * page;
  std::memset(start, 0, head);
  map_privately(start + head, whole);
  std::memset(start + head + whole, 0, bytes - head - whole);
  return true;
}

}  // namespace npu
