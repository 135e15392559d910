#include "tests/runtime/data/image_files.h"

#include <cstdio>
#include <cstdlib>

// jpeglib.h needs <cstdio> before it.
#include <jpeglib.h>
#include <png.h>

namespace troupe {

std::string Png(int height, int width, std::vector<uint8_t> samples, const PngForm& form) {
  std::string file;
  png_structp encoder = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, nullptr, nullptr);
  png_infop header = png_create_info_struct(encoder);
  const auto append = [](png_structp from, uint8_t* bytes, size_t count) {
    static_cast<std::string*>(png_get_io_ptr(from))->append(bytes, bytes + count);
  };
  png_set_write_fn(encoder, &file, append, [](png_structp) {});
  png_set_IHDR(encoder, header, width, height, form.depth, form.colour_type,
               form.interlaced ? PNG_INTERLACE_ADAM7 : PNG_INTERLACE_NONE,
               PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
  if (!form.palette.empty()) {
    png_set_PLTE(encoder, header, reinterpret_cast<const png_color*>(form.palette.data()),
                 static_cast<int>(form.palette.size() / 3));
  }
  if (!form.transparency.empty()) {
    png_set_tRNS(encoder, header, form.transparency.data(),
                 static_cast<int>(form.transparency.size()), nullptr);
  }
  std::vector<uint8_t*> rows(height);
  for (int row = 0; row < height; ++row) rows[row] = &samples[row * samples.size() / height];
  png_set_rows(encoder, header, rows.data());
  png_write_png(encoder, header, PNG_TRANSFORM_PACKING, nullptr);
  png_destroy_write_struct(&encoder, &header);
  return file;
}

std::string Jpeg(int height, int width, std::vector<uint8_t> samples, JpegForm form) {
  jpeg_error_mgr errors{};
  jpeg_compress_struct encoder = {.err = jpeg_std_error(&errors)};
  jpeg_create_compress(&encoder);
  uint8_t* bytes = nullptr;
  size_t size = 0;
  jpeg_mem_dest(&encoder, &bytes, &size);
  const int channels = static_cast<int>(samples.size()) / (height * width);
  encoder.image_height = height;
  encoder.image_width = width;
  encoder.input_components = channels;
  encoder.in_color_space = channels == 1 ? JCS_GRAYSCALE : channels == 3 ? JCS_RGB : JCS_CMYK;
  jpeg_set_defaults(&encoder);
  if (form == JpegForm::kYcck) jpeg_set_colorspace(&encoder, JCS_YCCK);
  if (form == JpegForm::kProgressive) jpeg_simple_progression(&encoder);
  jpeg_set_quality(&encoder, 100, TRUE);
  for (int channel = 0; channel < channels; ++channel) {
    encoder.comp_info[channel].h_samp_factor = encoder.comp_info[channel].v_samp_factor = 1;
  }
  jpeg_start_compress(&encoder, TRUE);
  for (size_t row = 0; row < height; ++row) {
    uint8_t* start = &samples[row * width * channels];
    jpeg_write_scanlines(&encoder, &start, 1);
  }
  jpeg_finish_compress(&encoder);
  jpeg_destroy_compress(&encoder);
  std::string file(bytes, bytes + size);
  std::free(bytes);
  return file;
}

std::vector<uint8_t> Gradient(int height, int width, int channels, int first) {
  std::vector<uint8_t> samples;
  for (int row = 0; row < height; ++row) {
    for (int column = 0; column < width; ++column) {
      for (int channel = 0; channel < channels; ++channel) {
        samples.push_back(first + (10 * row) + column + (40 * channel));
      }
    }
  }
  return samples;
}

}  // namespace troupe
