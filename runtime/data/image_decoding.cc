#include "runtime/data/image_decoding.h"

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>
#include <new>
#include <string>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"
#include "runtime/data/exif.h"

// jpeglib.h needs <cstdio> before it, and jerror.h needs jpeglib.h.
#include <jpeglib.h>
// Kept apart, so that they are not sorted.
#include <jerror.h>
#include <png.h>

namespace troupe {
namespace {

// Both libraries report an error by calling a function that must not return.
class ErrorTrap {
 public:
  explicit ErrorTrap(std::string_view format) : format_(format) {}

  // A failure jumps out of `calls`, so they must hold nothing that has a destructor.
  template <typename Calls>
  absl::Status Run(Calls calls) {
    if (setjmp(start_) != 0) {
      return Refusal("is a damaged or unsupported ", format_, " file: ", reason_);
    }
    calls();
    return absl::OkStatus();
  }

  [[noreturn]] void Fail(const char* reason) {
    reason_ = reason;
    std::longjmp(start_, 1);
  }

 private:
  std::string_view format_;
  std::string reason_;
  std::jmp_buf start_{};
};

absl::Status CheckSize(int64_t height, int64_t width) {
  if (height * width <= kMaxImagePixels) return absl::OkStatus();
  return Refusal("is ", width, " by ", height, " pixels, and an image may have at most ",
                 kMaxImagePixels, "; scale it down");
}

[[noreturn]] void FailJpeg(j_common_ptr decoder) {
  std::array<char, JMSG_LENGTH_MAX> reason{};
  decoder->err->format_message(decoder, reason.data());
  static_cast<ErrorTrap*>(decoder->client_data)->Fail(reason.data());
}

// libjpeg only warns about lost data, and makes up the pixels. The warnings that lose nothing are
// common in collections from the web.
void JudgeJpegMessage(j_common_ptr decoder, int level) {
  constexpr std::array kHarmless = {JWRN_EXTRANEOUS_DATA, JWRN_JFIF_MAJOR, JWRN_ADOBE_XFORM,
                                    JWRN_NOT_SEQUENTIAL};
  const bool warning = level < 0;
  if (warning && std::ranges::count(kHarmless, decoder->err->msg_code) == 0) FailJpeg(decoder);
}

// Each scan passes over the whole image, so a small file with thousands would stall the run.
void LimitJpegScans(j_common_ptr decoder) {
  constexpr int kMostScans = 500;
  if (reinterpret_cast<j_decompress_ptr>(decoder)->input_scan_number > kMostScans) {
    static_cast<ErrorTrap*>(decoder->client_data)->Fail("too many progressive scans");
  }
}

// By Adobe's convention the file holds 255 for no ink.
void ConvertInksToLight(Image& image) {
  uint8_t* bytes = image.pixels.get();
  for (int64_t pixel = 0; pixel < image.height * image.width; ++pixel) {
    const int black = bytes[(4 * pixel) + 3];
    for (int channel = 0; channel < 3; ++channel) {
      bytes[(3 * pixel) + channel] = ((bytes[(4 * pixel) + channel] * black) + 127) / 255;
    }
  }
  image.channels = 3;
}

absl::StatusOr<Image> DecodeJpeg(std::string_view file) {
  ErrorTrap trap("JPEG");
  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress = {.progress_monitor = LimitJpegScans};
  jpeg_decompress_struct decoder = {.err = jpeg_std_error(&errors), .client_data = &trap};
  errors.error_exit = FailJpeg;
  errors.emit_message = JudgeJpegMessage;
  const absl::Cleanup destroy = [&decoder] { jpeg_destroy_decompress(&decoder); };
  TROUPE_RETURN_IF_ERROR(trap.Run([&] {
    jpeg_create_decompress(&decoder);
    decoder.progress = &progress;
    jpeg_mem_src(&decoder, reinterpret_cast<const uint8_t*>(file.data()), file.size());
    jpeg_save_markers(&decoder, JPEG_APP0 + 1, UINT16_MAX);
    jpeg_read_header(&decoder, TRUE);
    // The header has chosen grey, RGB or CMYK, unless it is none of them.
    if (decoder.out_color_space == JCS_UNKNOWN) trap.Fail("unknown colour space");
  }));
  TROUPE_RETURN_IF_ERROR(CheckSize(decoder.image_height, decoder.image_width));
  TROUPE_RETURN_IF_ERROR(trap.Run([&] { jpeg_start_decompress(&decoder); }));
  TROUPE_ASSIGN_OR_RETURN(Image image, Image::Allocate(decoder.output_height, decoder.output_width,
                                                       decoder.output_components));
  TROUPE_RETURN_IF_ERROR(trap.Run([&] {
    while (decoder.output_scanline < image.height) {
      uint8_t* row = &image.pixels[decoder.output_scanline * image.width * image.channels];
      jpeg_read_scanlines(&decoder, &row, 1);
    }
  }));
  for (auto* marker = decoder.marker_list; marker != nullptr; marker = marker->next) {
    std::string_view block(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (absl::ConsumePrefix(&block, {"Exif\0\0", 6})) image.orientation = ExifOrientation(block);
  }
  if (decoder.out_color_space == JCS_CMYK) ConvertInksToLight(image);
  return image;
}

[[noreturn]] void FailPng(png_structp decoder, const char* reason) {
  static_cast<ErrorTrap*>(png_get_error_ptr(decoder))->Fail(reason);
}

void IgnorePngWarning(png_structp /*decoder*/, const char* /*reason*/) {}

void TakePngBytes(png_structp decoder, uint8_t* out, size_t count) {
  auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(decoder));
  if (count > rest.size()) png_error(decoder, "it ends too soon");
  rest.remove_prefix(rest.copy(reinterpret_cast<char*>(out), count));
}

absl::StatusOr<Image> DecodePng(std::string_view file) {
  ErrorTrap trap("PNG");
  png_structp decoder = nullptr;
  png_infop header = nullptr;
  const absl::Cleanup destroy = [&] { png_destroy_read_struct(&decoder, &header, nullptr); };
  TROUPE_RETURN_IF_ERROR(trap.Run([&] {
    decoder = png_create_read_struct(PNG_LIBPNG_VER_STRING, &trap, FailPng, IgnorePngWarning);
    header = png_create_info_struct(decoder);
    if (header == nullptr) trap.Fail("libpng could not start");
    png_set_read_fn(decoder, &file, TakePngBytes);
    // Text and colour profiles are of no use here, and may be large once decompressed.
    png_set_keep_unknown_chunks(decoder, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_set_keep_unknown_chunks(decoder, PNG_HANDLE_CHUNK_AS_DEFAULT,
                                reinterpret_cast<png_const_bytep>("eXIf"), 1);
    png_read_info(decoder, header);
  }));
  const int64_t height = png_get_image_height(decoder, header);
  const int64_t width = png_get_image_width(decoder, header);
  TROUPE_RETURN_IF_ERROR(CheckSize(height, width));
  const bool colour = (png_get_color_type(decoder, header) & PNG_COLOR_MASK_COLOR) != 0;
  TROUPE_ASSIGN_OR_RETURN(Image image, Image::Allocate(height, width, colour ? 3 : 1));
  TROUPE_RETURN_IF_ERROR(trap.Run([&] {
    png_set_expand(decoder);
    png_set_scale_16(decoder);
    png_set_strip_alpha(decoder);
    const int passes = png_set_interlace_handling(decoder);
    png_read_update_info(decoder, header);
    for (int pass = 0; pass < passes; ++pass) {
      for (int64_t row = 0; row < height; ++row) {
        png_read_row(decoder, &image.pixels[row * width * image.channels], nullptr);
      }
    }
  }));
  png_uint_32 exif_size = 0;
  if (png_bytep exif = nullptr; png_get_eXIf_1(decoder, header, &exif_size, &exif) != 0) {
    image.orientation = ExifOrientation({reinterpret_cast<const char*>(exif), exif_size});
  }
  return image;
}

}  // namespace

absl::StatusOr<Image> Image::Allocate(int64_t height, int64_t width, int channels) {
  Image image = {.height = height, .width = width, .channels = channels};
  image.pixels.reset(new (std::nothrow) uint8_t[height * width * channels]);
  if (image.pixels == nullptr) return absl::ResourceExhaustedError("no memory to decode it in");
  return image;
}

absl::StatusOr<Image> DecodeImage(std::string_view file) {
  if (file.starts_with("\xFF\xD8")) return DecodeJpeg(file);
  if (file.starts_with("\x89PNG")) return DecodePng(file);
  return Refusal("is neither a JPEG nor a PNG file");
}

}  // namespace troupe
