#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "google/protobuf/text_format.h"
#include "job/job.pb.h"
#include "runtime/data/dataset.h"
#include "tests/runtime/data/test_files.h"

namespace troupe {

// Opens jobs whose inputs are all I32.
class DatasetTest : public FolderTest {
 protected:
  using Values = std::vector<int32_t>;

  absl::Status Open(const std::string& job_text) {
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(job_text, &job_));
    for (proto::Input& input : *job_.mutable_input()) input.set_dtype(proto::I32);
    TROUPE_ASSIGN_OR_RETURN(dataset_, Dataset::Open(job_, folder()));
    return absl::OkStatus();
  }

  Dataset& dataset() const { return *dataset_; }

  Values Read(int input, int64_t step, const Region& region) const {
    Values values(ElementCount(region.shape));
    EXPECT_THAT(dataset_->ReadTraining(input, step, region, values.data()), Succeeds());
    return values;
  }

  Values Read(int input, int64_t step) const {
    const auto& shape = job_.input(input).shape();
    return Read(input, step, Region::Whole({shape.begin(), shape.end()}));
  }

  Values ReadHeldOut(int input, const Region& region) const {
    Values values(ElementCount(region.shape));
    EXPECT_THAT(dataset_->ReadHeldOut(input, region, values.data()), Succeeds());
    return values;
  }

 private:
  proto::Job job_;
  std::unique_ptr<Dataset> dataset_;
};

}  // namespace troupe
