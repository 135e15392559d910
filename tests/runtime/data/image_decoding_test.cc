#include "runtime/data/image_decoding.h"

#include <png.h>
#include <zlib.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "tests/runtime/data/image_files.h"
#include "tests/runtime/data/test_files.h"

namespace troupe {
namespace {

using testing::ElementsAre;
using testing::Pointwise;
using Bytes = std::vector<uint8_t>;

MATCHER(SurvivesJpeg, "") { return std::abs(std::get<0>(arg) - std::get<1>(arg)) <= 3; }

Bytes Decode(const std::string& file) {
  const absl::StatusOr<Image> image = DecodeImage(file);
  EXPECT_THAT(image, Succeeds());
  if (!image.ok()) return {};
  const uint8_t* pixels = image->pixels.get();
  return {pixels, pixels + (image->height * image->width * image->channels)};
}

std::vector<std::string> Specimens() {
  return {Png(9, 10, Gradient(9, 10, 3)), Png(9, 10, Gradient(9, 10, 3), {.interlaced = true}),
          Jpeg(9, 10, Gradient(9, 10, 3), JpegForm::kColour),
          Jpeg(9, 10, Gradient(9, 10, 3), JpegForm::kProgressive),
          Jpeg(9, 10, Gradient(9, 10, 4), JpegForm::kYcck)};
}

TEST(ImageDecodingTest, ReadsEveryKindOfPng) {
  const Bytes colours = Gradient(9, 10, 3);
  EXPECT_EQ(Decode(Png(9, 10, colours)), colours);
  EXPECT_EQ(Decode(Png(9, 10, colours, {.interlaced = true})), colours);
  EXPECT_THAT(Decode(Png(1, 2, {7, 200}, {PNG_COLOR_TYPE_GRAY})), ElementsAre(7, 200));
  EXPECT_THAT(Decode(Png(1, 3, {1, 0, 1}, {PNG_COLOR_TYPE_GRAY, 1})), ElementsAre(255, 0, 255));
  EXPECT_THAT(Decode(Png(1, 2, {7, 0, 9, 99}, {PNG_COLOR_TYPE_GRAY_ALPHA})), ElementsAre(7, 9));
  EXPECT_THAT(Decode(Png(1, 1, {1, 2, 3, 0}, {PNG_COLOR_TYPE_RGBA})), ElementsAre(1, 2, 3));
  EXPECT_THAT(Decode(Png(1, 1, {255, 255, 0, 255, 128, 0, 9, 9}, {PNG_COLOR_TYPE_RGBA, 16})),
              ElementsAre(255, 1, 128));
  const PngForm indexed = {.colour_type = PNG_COLOR_TYPE_PALETTE,
                           .depth = 2,
                           .palette = {1, 2, 3, 4, 5, 6, 7, 8, 9},
                           .transparency = {0}};
  EXPECT_THAT(Decode(Png(1, 2, {2, 0}, indexed)), ElementsAre(7, 8, 9, 1, 2, 3));
}

TEST(ImageDecodingTest, ReadsEveryKindOfJpeg) {
  const Bytes greys = Gradient(9, 10, 1);
  EXPECT_THAT(Decode(Jpeg(9, 10, greys, JpegForm::kGrey)), Pointwise(SurvivesJpeg(), greys));
  const Bytes colours = Gradient(9, 10, 3);
  for (const JpegForm form : {JpegForm::kColour, JpegForm::kProgressive}) {
    EXPECT_THAT(Decode(Jpeg(9, 10, colours, form)), Pointwise(SurvivesJpeg(), colours));
  }
  for (const JpegForm form : {JpegForm::kCmyk, JpegForm::kYcck}) {
    EXPECT_THAT(Decode(Jpeg(1, 2, {250, 100, 0, 255, 250, 100, 0, 102}, form)),
                Pointwise(SurvivesJpeg(), Bytes{250, 100, 0, 100, 40, 0}));
  }
}

TEST(ImageDecodingTest, AcceptsStrayBytesBetweenJpegSegments) {
  const std::string file = Jpeg(9, 10, Gradient(9, 10, 3), JpegForm::kColour);
  EXPECT_EQ(Decode(std::string(file).insert(file.find("\xFF\xDA"), "stray")), Decode(file));
}

TEST(ImageDecodingTest, NeverMakesUpThePixelsOfATruncatedFile) {
  for (const std::string& file : Specimens()) {
    const Bytes whole = Decode(file);
    for (size_t size = 0; size < file.size(); ++size) {
      const std::string start = file.substr(0, size);
      if (DecodeImage(start).ok()) {
        ASSERT_EQ(Decode(start), whole) << size;
      }
    }
    EXPECT_THAT(DecodeImage(file.substr(0, file.size() - 20)), IsRefused("is a damaged"));
  }
}

TEST(ImageDecodingTest, TakesDamageToAnyByteInSilence) {
  testing::internal::CaptureStderr();
  for (const std::string& file : Specimens()) {
    int refused = 0;
    for (size_t offset = 0; offset < file.size(); ++offset) {
      std::string damaged = file;
      damaged[offset] ^= 0x15;
      refused += absl::IsInvalidArgument(DecodeImage(damaged).status()) ? 1 : 0;
    }
    EXPECT_GT(refused, 20);
  }
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

TEST(ImageDecodingTest, RefusesAHugeImageFromItsHeader) {
  std::string jpeg = Jpeg(1, 1, {0}, JpegForm::kGrey);
  jpeg.replace(jpeg.find("\xFF\xC0") + 5, 4, "\xEA\x60\xC3\x50");
  EXPECT_THAT(DecodeImage(jpeg), IsRefused("50000 by 60000 pixels"));

  std::string png = Png(1, 1, {0, 0, 0});
  png.replace(16, 8, SwapBytes(BytesOf<uint32_t>({50000, 60000}), 4));
  const uint32_t checksum = crc32(0, reinterpret_cast<const uint8_t*>(&png[12]), 17);
  png.replace(29, 4, SwapBytes(BytesOf<uint32_t>({checksum}), 4));
  EXPECT_THAT(DecodeImage(png), IsRefused("50000 by 60000 pixels"));
}

TEST(ImageDecodingTest, RefusesEndlessScans) {
  // Relabelled as progressive, this file has one scan of DC coefficients, which may be repeated.
  std::string file = Jpeg(1, 1, {128}, JpegForm::kGrey);
  file[file.find("\xFF\xC0") + 1] = '\xC2';
  const size_t start = file.find("\xFF\xDA");
  file[start + 8] = 0;  // The last coefficient that the scan holds.
  const std::string scan = file.substr(start, file.size() - 2 - start);
  EXPECT_THAT(Decode(file.insert(start, scan)), ElementsAre(128));
  for (int repeat = 0; repeat < 500; ++repeat) file.insert(start, scan);
  EXPECT_THAT(DecodeImage(file), IsRefused("too many progressive scans"));
}

}  // namespace
}  // namespace troupe
