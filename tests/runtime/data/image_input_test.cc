#include <algorithm>
#include <cmath>
#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "google/protobuf/text_format.h"
#include "job/job.pb.h"
#include "runtime/data/dataset.h"
#include "runtime/data/image_transform.h"
#include "tests/runtime/data/image_files.h"
#include "tests/runtime/data/test_files.h"

namespace troupe {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::FloatNear;
using testing::HasSubstr;
using testing::Pointwise;
using Floats = std::vector<float>;

constexpr std::string_view kTrain = "train {}";
constexpr std::string_view kHalves = "train { shuffle: true } evaluation { held_out_fraction: .5 }";

class ImageInputTest : public FolderTest {
 protected:
  absl::Status Open(const std::string& job_text) {
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(job_text, &job_));
    TROUPE_ASSIGN_OR_RETURN(dataset_, Dataset::Open(job_, folder()));
    return absl::OkStatus();
  }

  // Input 0 has the pixels of the folder `all`, and input 1 the labels.
  absl::Status Open(const Shape& shape, std::string_view images, std::string_view rest = "") {
    return Open(absl::StrCat("input { name: 'x' file: 'all' shape: ", ToString(shape), " images { ",
                             images, " } } input { name: 'y' file: 'all' dtype: I64 shape: ",
                             shape[0], " images { labels: true } } ", rest));
  }

  void PutGrey(const std::string& name, int height, const std::vector<uint8_t>& values) const {
    Put(name, Png(height, static_cast<int>(values.size()) / height, values, {.colour_type = 0}));
  }

  // In 0..255, which suits a job that sets no mean or std.
  Floats Pixels(int64_t step, const Region& region) const {
    Floats values(ElementCount(region.shape));
    EXPECT_THAT(dataset_->ReadTraining(0, step, region, values.data()), Succeeds());
    for (float& value : values) value *= 255;
    return values;
  }

  Floats Pixels(int64_t step = 0) const {
    const auto& shape = job_.input(0).shape();
    return Pixels(step, Region::Whole({shape.begin(), shape.end()}));
  }

  std::vector<int64_t> Labels(int64_t step = 0) const {
    std::vector<int64_t> labels(job_.input(1).shape(0));
    EXPECT_THAT(dataset_->ReadTraining(1, step, {{0}, {std::ssize(labels)}}, labels.data()),
                Succeeds());
    return labels;
  }

  template <typename Element>
  std::vector<Element> HeldOut(int input, const Shape& shape) const {
    std::vector<Element> values(ElementCount(shape));
    EXPECT_THAT(dataset_->ReadHeldOut(input, Region::Whole(shape), values.data()), Succeeds());
    return values;
  }

  // The distinct batches of many epochs.
  std::set<std::vector<int>> Variants() const {
    std::set<std::vector<int>> variants;
    for (int step = 0; step < 200; ++step) {
      std::vector<int> rounded;
      for (const float value : Pixels(step))
        rounded.push_back(static_cast<int>(std::lround(value)));
      variants.insert(rounded);
    }
    return variants;
  }

  Dataset& dataset() { return *dataset_; }

 private:
  proto::Job job_;
  std::unique_ptr<Dataset> dataset_;
};

auto Near(const Floats& values) { return Pointwise(FloatNear(1e-3), values); }

TEST_F(ImageInputTest, NumbersClassesAndOrdersFilesByName) {
  PutGrey("all/dog/b.png", 1, {4});
  PutGrey("all/dog/a.JPEG", 1, {3});  // The content decides the format.
  PutGrey("all/Zebra/deeper/z.png", 1, {1});
  Put("all/cat/c.jpg", Jpeg(1, 1, {2}, JpegForm::kGrey));
  for (const char* skipped : {"all/cat/._c.jpg", "all/cat/notes.txt", "all/.cache/a.png",
                              "all/loose.png", "all/deer/Thumbs.db"}) {
    Put(skipped, "not an image");
  }
  std::filesystem::create_directory_symlink("..", folder() / "all/cat/circle");
  ASSERT_THAT(Open({4, 1, 1, 1}, ""), Succeeds());
  EXPECT_EQ(dataset().batches(), 1);
  EXPECT_THAT(Pixels(), Near({1, 2, 3, 4}));
  EXPECT_THAT(Labels(), ElementsAre(0, 1, 3, 3));
}

TEST_F(ImageInputTest, AllFoldersShareTheNumbersOfTheTrainingClasses) {
  for (const char* name : {"part1/b/1.png", "part2/a/1.png", "part2/c/1.png", "test/c/1.png"}) {
    PutGrey(name, 1, {0});
  }
  const std::string job =
      "input { dtype: I32 shape: 3 file: 'part*' evaluation_file: 'test' images { labels: true } }"
      "evaluation {}";
  ASSERT_THAT(Open(job), Succeeds());
  std::vector<int32_t> labels(3);
  ASSERT_THAT(dataset().ReadTraining(0, 0, Region::Whole({3}), labels.data()), Succeeds());
  EXPECT_THAT(labels, ElementsAre(1, 0, 2));
  EXPECT_THAT(HeldOut<int32_t>(0, {1}), ElementsAre(2));
  PutGrey("test/d/1.png", 1, {0});
  EXPECT_THAT(Open(job), IsRefused("test/d: the training data has no class 'd'"));
}

TEST_F(ImageInputTest, HoldsOutAShareOfEveryClassAndKeepsLabelsWithTheirImages) {
  for (uint8_t image = 0; image < 12; ++image) {
    PutGrey(absl::StrCat("all/", image / 4, "/", image % 4, ".png"), 1, {image});
  }
  ASSERT_THAT(Open({6, 1, 1, 1}, "", kHalves), Succeeds());
  ASSERT_EQ(dataset().held_out_rows(), 6);
  EXPECT_THAT(HeldOut<int64_t>(1, {6}), ElementsAre(0, 0, 1, 1, 2, 2));
  std::set<int64_t> seen;
  for (const float value : HeldOut<float>(0, {6, 1, 1, 1})) seen.insert(std::lround(255 * value));
  const Floats pixels = Pixels(7);
  for (int row = 0; row < 6; ++row) {
    EXPECT_EQ(Labels(7)[row], std::lround(pixels[row]) / 4);
    seen.insert(std::lround(pixels[row]));
  }
  EXPECT_EQ(seen.size(), 12);
  EXPECT_NE(Pixels(8), pixels);
}

TEST_F(ImageInputTest, ConvertsChannelsAndNormalises) {
  Put("all/a/colour.png", Png(1, 2, {255, 0, 51, 0, 255, 102}));
  PutGrey("all/a/grey.png", 1, {51, 102});
  ASSERT_THAT(Open({2, 3, 1, 2}, ""), Succeeds());
  EXPECT_THAT(Pixels(), Near({255, 0, 0, 255, 51, 102, 51, 102, 51, 102, 51, 102}));
  ASSERT_THAT(Open({2, 1, 1, 2}, ""), Succeeds());
  EXPECT_THAT(Pixels(), Near({82.059, 161.313, 51, 102}));
  ASSERT_THAT(Open({1, 3, 1, 2}, "mean: 0.2 std: [1, 2, 0.5]"), Succeeds());
  EXPECT_THAT(Pixels(), Near({204, -51, -25.5, 102, 0, 102}));
}

TEST_F(ImageInputTest, ResizesWithATriangleThatWidensToShrink) {
  PutGrey("all/a/1.png", 2, {0, 70, 140, 0, 0, 70, 140, 0});
  // Weights of 3, 3 and 1 sevenths: the fourth would lie outside the image.
  ASSERT_THAT(Open({1, 1, 1, 2}, ""), Succeeds());
  EXPECT_THAT(Pixels(), Near({50, 70}));
  PutGrey("all/a/1.png", 2, {0, 100});
  ASSERT_THAT(Open({1, 1, 4, 1}, ""), Succeeds());
  EXPECT_THAT(Pixels(), Near({0, 25, 75, 100}));
  ASSERT_THAT(Open({1, 1, 2, 1}, "resize: 2"), Succeeds());
  EXPECT_THAT(Pixels(), Near({25, 75}));
}

TEST_F(ImageInputTest, CropsAnywhereAndFlipsOnlyInTraining) {
  using Batch = std::vector<int>;
  PutGrey("all/a/1.png", 1, {1, 2, 3, 4});
  ASSERT_THAT(Open({1, 1, 1, 2}, "crop: RANDOM", kTrain), Succeeds());
  EXPECT_THAT(Variants(), ElementsAre(Batch{1, 2}, Batch{2, 3}, Batch{3, 4}));
  ASSERT_THAT(Open({1, 1, 1, 2}, "flip: true", kTrain), Succeeds());
  EXPECT_THAT(Variants(), ElementsAre(Batch{2, 3}, Batch{3, 2}));
  ASSERT_THAT(Open({1, 1, 1, 4}, "crop: RANDOM padding: 1", kTrain), Succeeds());
  EXPECT_THAT(Variants(), ElementsAre(Batch{0, 0, 0, 0}, Batch{0, 1, 2, 3}, Batch{1, 2, 3, 4},
                                      Batch{2, 3, 4, 0}));
  ASSERT_THAT(Open({1, 1, 1, 2}, "crop: RANDOM flip: true"), Succeeds());
  EXPECT_THAT(Variants(), ElementsAre(Batch{2, 3}));

  for (int copy = 2; copy <= 16; ++copy)
    PutGrey(absl::StrCat("all/a/", copy, ".png"), 1, {1, 2, 3, 4});
  ASSERT_THAT(Open({8, 1, 1, 2}, "crop: RANDOM_RESIZED flip: true", kHalves), Succeeds());
  const Floats held_out = HeldOut<float>(0, {8, 1, 1, 2});
  for (int index = 0; index < 16; ++index)
    EXPECT_NEAR(255 * held_out[index], 2 + (index % 2), 1e-3);
}

TEST_F(ImageInputTest, EveryRegionIsPartOfTheSameBatchOnAnyNumberOfThreads) {
  for (int image = 0; image < 5; ++image) {
    Put(absl::StrCat("all/a/", image, ".png"), Png(9 + image, 10, Gradient(9 + image, 10, 3)));
  }
  const Shape whole = {5, 3, 4, 6};
  for (const std::string crop : {"RANDOM padding: 3", "RANDOM_RESIZED"}) {
    const std::string images = "flip: true mean: [0, 1, 2] crop: " + crop;
    ASSERT_THAT(Open(whole, images + " threads: 1", "seed: 1 train {}"), Succeeds());
    const Floats other_seed = Pixels(3);
    ASSERT_THAT(Open(whole, images + " threads: 1", kTrain), Succeeds());
    const Floats batch = Pixels(3);
    EXPECT_NE(batch, other_seed);
    ASSERT_THAT(Open(whole, images + " threads: 4", kTrain), Succeeds());
    for (const Region& region : std::vector<Region>{Region::Whole(whole),
                                                    {{3, 0, 0, 0}, {2, 3, 4, 6}},
                                                    {{1, 1, 2, 1}, {4, 2, 2, 3}},
                                                    {{0, 2, 0, 5}, {5, 1, 4, 1}},
                                                    {{0, 3, 0, 0}, {5, 0, 4, 6}},
                                                    {{5, 0, 0, 0}, {0, 3, 4, 6}}}) {
      Floats expected;
      ForEachRun(whole, region, [&](int64_t first, int64_t count) {
        expected.insert(expected.end(), batch.begin() + first, batch.begin() + first + count);
      });
      EXPECT_EQ(Pixels(3, region), expected);
    }
  }
}

TEST_F(ImageInputTest, ADamagedFileFailsOnlyTheRegionsThatHaveIt) {
  PutGrey("all/a/1.png", 1, {9});
  Put("all/a/2.png", "<html>");
  Put("all/a/3.png", "");
  ASSERT_THAT(Open({3, 1, 1, 1}, "threads: 3"), Succeeds());
  EXPECT_THAT(Labels(), ElementsAre(0, 0, 0));
  EXPECT_THAT(Pixels(0, Region::Whole({1, 1, 1, 1})), Near({9}));
  Floats out(4);
  EXPECT_THAT(dataset().ReadTraining(0, 0, Region::Whole({3, 1, 1, 1}), out.data()),
              AllOf(IsRefused("input 'x'"), IsRefused("all/a/2.png: is neither a JPEG nor a PNG")));
  EXPECT_THAT(dataset().ReadTraining(0, 0, {{2, 0, 0, 0}, {1, 1, 1, 1}}, out.data()),
              IsRefused("3.png: is empty"));
  EXPECT_FALSE(dataset().ReadTraining(0, 0, Region::Whole({4, 1, 1, 1}), out.data()).ok());
}

TEST_F(ImageInputTest, RefusesFoldersThatCannotFeedTheJob) {
  EXPECT_THAT(Open({1, 1, 1, 1}, ""), IsRefused("all: cannot be read as a folder of images"));
  PutGrey("all/1.png", 1, {0});
  EXPECT_THAT(Open({1, 1, 1, 1}, ""), IsRefused("each class needs a subfolder"));
  PutGrey("all/a/1.png", 1, {0});
  PutGrey("all/a/2.png", 1, {0});
  EXPECT_THAT(Open({3, 1, 1, 1}, ""), IsRefused("too few images for a batch: it gets 2"));
  EXPECT_THAT(Open({1, 1, 1, 1}, "", "evaluation { held_out_fraction: 0.1 }"),
              IsRefused("too few images for evaluation"));
  Put("weights", Idx(8, {2}, "ab"));
  const std::string weights = "input { shape: 1 file: 'weights' }";
  EXPECT_THAT(Open({1, 1, 1, 1}, "", weights), Succeeds());
  EXPECT_THAT(Open({1, 1, 1, 1}, "", absl::StrCat(weights, kHalves)), IsRefused("different rows"));
  std::filesystem::create_directory_symlink("gone", folder() / "all/b");
  EXPECT_THAT(Open({1, 1, 1, 1}, ""), IsRefused("all/b: cannot be read"));
}

TEST_F(ImageInputTest, RefusesSettingsThatMakeNoSense) {
  for (const auto& [images, reason] : std::vector<std::pair<const char*, const char*>>{
           {"resize: 3", "resize must be from the input's shorter side, 4,"},
           {"resize: 65536", "resize must be"},
           {"crop: 7", "unknown crop"},
           {"crop: RANDOM padding: -1", "padding must be"},
           {"padding: 1", "padding needs"},
           {"least_area: 0.5", "least_area needs"},
           {"crop: RANDOM_RESIZED least_area: nan", "least_area must be"},
           {"mean: [0, 0]", "mean has 2 numbers"},
           {"mean: inf", "mean must be finite"},
           {"std: 0", "std must be above 0"},
           {"threads: -1", "threads must be"},
           {"labels: true", "labels are I32 or I64 [batch]"}}) {
    EXPECT_THAT(Open({1, 3, 4, 5}, images), IsRefused(reason));
  }
  for (const Shape& shape : std::vector<Shape>{{1}, {1, 4, 4, 3}, {1, 3, 0, 4}}) {
    EXPECT_THAT(Open(shape, ""), IsRefused("pixels are F32 [batch, 1 or 3, height, width]"));
  }
  EXPECT_THAT(Open("input { dtype: I32 shape: 1 file: 'all' images { labels: true flip: true } }"),
              IsRefused("takes no other setting"));
  EXPECT_THAT(Open("input { shape: [1, 2] file: 'all' images {} tokens {} }"), IsRefused("both"));
}

ImageView RandomBox(int64_t height, int64_t width, int64_t row) {
  proto::Input input;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(
      "shape: [1, 3, 8, 8] images { crop: RANDOM_RESIZED least_area: 0.25 }", &input));
  return ImageTransform::Create(input)->ChooseView(height, width, SampleDraws(1, 2, row));
}

TEST(ImageTransformTest, RandomBoxesSpanTheirRangeOfAreasAndProportions) {
  std::set<double> areas;
  std::set<double> proportions;
  for (int row = 0; row < 500; ++row) {
    const auto [rows, columns] = RandomBox(1000, 1000, row);
    ASSERT_GE(std::min(rows.first, columns.first), 0);
    ASSERT_LE(std::max(rows.first + rows.length, columns.first + columns.length), 1000);
    areas.insert(static_cast<double>(rows.length * columns.length) / 1e6);
    proportions.insert(static_cast<double>(columns.length) / static_cast<double>(rows.length));
  }
  EXPECT_NEAR(*areas.begin(), 0.25, 0.01);
  EXPECT_GT(*areas.rbegin(), 0.9);
  EXPECT_NEAR(*proportions.begin(), 0.75, 0.01);
  EXPECT_NEAR(*proportions.rbegin(), 1.33, 0.01);
}

TEST(ImageTransformTest, AThinImageGivesItsMiddle) {
  const auto [rows, columns] = RandomBox(3, 1000, 0);
  EXPECT_THAT((Shape{rows.first, rows.length, columns.first, columns.length}),
              ElementsAre(0, 3, 498, 4));
}

// A resumed run must see the crops that the first would have seen.
TEST(ImageTransformTest, KeepsItsDrawsBetweenVersions) {
  const auto [rows, columns] = RandomBox(375, 500, 3);
  EXPECT_THAT((Shape{rows.first, rows.length, columns.first, columns.length}),
              ElementsAre(105, 258, 31, 234));
}

TEST_F(ImageInputTest, SaysWhatItFoundAndTakesClutterForNoClass) {
  PutGrey("all/cat/1.png", 1, {1});
  Put("all/__MACOSX/cat/._1.png", "a resource fork");
  Put("all/cat/Thumbs.db", "thumbnails");
  Put("all/dog/1.webp", "RIFF");
  ASSERT_THAT(Open({1, 1, 1, 1}, ""), Succeeds());
  EXPECT_THAT(Labels(), ElementsAre(0));
  EXPECT_THAT(dataset().Notices(1),
              ElementsAre(HasSubstr("all has 1 image in 2 classes: cat, dog"),
                          AllOf(HasSubstr("skipped 1 file"), HasSubstr("dog/1.webp")),
                          HasSubstr("empty classes, with no .jpg or .png file: dog")));
}

TEST_F(ImageInputTest, WarnsOfAFolderOneLevelTooHigh) {
  PutGrey("all/train/cat/1.png", 1, {1});
  PutGrey("all/train/dog/1.png", 1, {1});
  ASSERT_THAT(Open({1, 1, 1, 1}, ""), Succeeds());
  EXPECT_THAT(dataset().Notices(1).back(),
              AllOf(HasSubstr("only one class"), HasSubstr("all/train?")));
}

TEST_F(ImageInputTest, ClassesKeepTheNumbersOfTheWeights) {
  for (const char* name : {"ant", "cat", "dog"})
    PutGrey(absl::StrCat("all/", name, "/1.png"), 1, {1});
  ASSERT_THAT(Open({3, 1, 1, 1}, ""), Succeeds());
  const Numbering stored = {.classes = {{"labels", {"bee", "cat", "dog"}}}};
  EXPECT_THAT(dataset().Adopt(Numbering::From(stored.ToMetadata()).value(), "w"),
              ElementsAre(HasSubstr("numbered from 3: 'ant'")));
  EXPECT_THAT(Labels(), ElementsAre(3, 1, 2));

  ASSERT_THAT(Open({3, 1, 1, 1}, ""), Succeeds());
  EXPECT_THAT(dataset().Adopt({.classes = {{"y", {"car", "ship"}}}}, "w"),
              ElementsAre(HasSubstr("numbered afresh")));
  EXPECT_THAT(Labels(), ElementsAre(0, 1, 2));
}

TEST_F(ImageInputTest, SkipsAndCountsUnreadableImagesOnRequest) {
  for (const uint8_t number : {1, 2, 3, 4, 5, 6, 7, 8}) {
    PutGrey(absl::StrCat("all/", number <= 4 ? "a/" : "b/", +number, ".png"), 1, {number});
  }
  Put("all/a/3.png", "a training image");
  Put("all/b/6.png", "a held-out image");
  const std::string rest =
      "train {} evaluation { held_out_fraction: .5 } skip_unreadable_images: true";
  ASSERT_THAT(Open({4, 1, 1, 1}, "", rest), Succeeds());
  EXPECT_THAT(Pixels(), Pointwise(FloatNear(1e-3), Floats{1, 1, 5, 7}));
  EXPECT_THAT(Labels(), ElementsAre(0, 0, 1, 1));
  ASSERT_EQ(dataset().held_out_rows(), 3);
  EXPECT_THAT(HeldOut<int64_t>(1, {3}), ElementsAre(0, 0, 1));
  EXPECT_THAT(dataset().unreadable_images(), ElementsAre(HasSubstr("3.png"), HasSubstr("6.png")));

  Put("rows", Npy("<i4", "(8,)", BytesOf(Count<int32_t>(8))));
  EXPECT_THAT(
      Open({4, 1, 1, 1}, "", "input { shape: 4 file: 'rows' } skip_unreadable_images: true"),
      IsRefused("would no longer pair up"));
}

TEST_F(ImageInputTest, TurnsAnImageUprightOnRequest) {
  using std::string_literals::operator""s;
  // What Pillow's ImageOps.exif_transpose makes of the rows 10 50 and 150 250, by orientation.
  const std::vector<Floats> upright = {{10, 50, 150, 250}, {50, 10, 250, 150}, {250, 150, 50, 10},
                                       {150, 250, 10, 50}, {10, 150, 50, 250}, {150, 10, 250, 50},
                                       {250, 50, 150, 10}, {50, 250, 10, 150}};
  for (char orientation = 1; orientation <= 8; ++orientation) {
    const std::string tiff =
        orientation % 2 == 0 ? "II*\0\x08\0\0\0\1\0\x12\1\3\0\1\0\0\0"s + orientation + "\0\0\0"s
                             : "MM\0*\0\0\0\x08\0\1\1\x12\0\3\0\0\0\1\0"s + orientation + "\0\0"s;
    Put("all/a/1.jpg", Jpeg(2, 2, {10, 50, 150, 250}, JpegForm::kGrey)
                           .insert(2, "\xFF\xE1\0\x1E"s + "Exif\0\0"s + tiff));
    ASSERT_THAT(Open({1, 1, 2, 2}, "exif_rotation: true"), Succeeds());
    EXPECT_THAT(Pixels(), Pointwise(FloatNear(3), upright[orientation - 1])) << +orientation;
    ASSERT_THAT(Open({1, 1, 2, 2}, ""), Succeeds());
    EXPECT_THAT(Pixels(), Pointwise(FloatNear(3), upright[0]));
  }
}

}  // namespace
}  // namespace troupe
