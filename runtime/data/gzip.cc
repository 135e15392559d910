#include "runtime/data/gzip.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/cleanup/cleanup.h"

#define ZLIB_CONST
#include <zlib.h>

namespace troupe {
namespace {

Buffer OwnMapping(void* address, size_t size) {
  return {static_cast<std::byte*>(address), [size](std::byte* start) { munmap(start, size); }};
}

// Doubles a mapping, which unlike a vector neither copies nor throws.
absl::Status Grow(Buffer& memory, size_t& capacity) {
  constexpr size_t kFirstCapacity = size_t{1} << 20U;
  const size_t larger = std::max(kFirstCapacity, 2 * capacity);
  const auto host_memory = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  void* address = MAP_FAILED;
  if (memory == nullptr) {
    address = mmap(nullptr, larger, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  } else if (larger <= host_memory / 2) {
    address = mremap(memory.get(), capacity, larger, MREMAP_MAYMOVE);
  }
  if (address == MAP_FAILED) {
    return Refusal("is too large to decompress in memory (over ", capacity,
                   " bytes); gunzip it, and it is read from the disk as needed");
  }
  std::ignore = memory.release();  // mremap has taken it over.
  memory = OwnMapping(address, larger);
  capacity = larger;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<InputFile> Gunzip(InputFile file) {
  constexpr int kGzipOnly = 16 + MAX_WBITS;
  constexpr size_t kLargestPiece = size_t{1} << 30U;  // zlib counts in 32 bits.
  z_stream stream{};
  if (inflateInit2(&stream, kGzipOnly) != Z_OK) {
    return absl::ResourceExhaustedError("there is no memory to decompress it with");
  }
  const absl::Cleanup end_stream = [&stream] { inflateEnd(&stream); };

  Buffer memory;
  size_t capacity = 0;
  size_t size = 0;
  TROUPE_RETURN_IF_ERROR(file.Map());
  TROUPE_ASSIGN_OR_RETURN(std::string_view rest, file.Contents());
  while (true) {
    if (size == capacity) TROUPE_RETURN_IF_ERROR(Grow(memory, capacity));
    stream.next_in = reinterpret_cast<const Bytef*>(rest.data());
    stream.avail_in = std::min(rest.size(), kLargestPiece);
    stream.next_out = reinterpret_cast<Bytef*>(memory.get() + size);
    stream.avail_out = std::min(capacity - size, kLargestPiece);
    const int result = inflate(&stream, Z_NO_FLUSH);
    rest.remove_prefix(reinterpret_cast<const char*>(stream.next_in) - rest.data());
    size = reinterpret_cast<std::byte*>(stream.next_out) - memory.get();
    if (result == Z_OK) continue;
    if (result == Z_BUF_ERROR) return Refusal("is truncated: its gzip stream does not end");
    if (result != Z_STREAM_END) {
      return Refusal("is a damaged gzip file: ",
                     stream.msg != nullptr ? stream.msg : zError(result));
    }
    // Like gzip itself, accept padding with zeros.
    if (rest.find_first_not_of('\0') == std::string_view::npos) break;
    if (!rest.starts_with("\x1F\x8B")) {
      return Refusal("has ", rest.size(), " stray bytes after its gzip stream");
    }
    inflateReset(&stream);
  }
  if (size == 0) return Refusal("is empty once decompressed");
  return InputFile::InMemory(std::move(memory), static_cast<int64_t>(size));
}

}  // namespace troupe
