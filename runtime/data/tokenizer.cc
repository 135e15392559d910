#include "runtime/data/tokenizer.h"

#include <algorithm>
#include <memory>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "runtime/data/dataset.h"

namespace troupe {

absl::StatusOr<Tokenizer> Tokenizer::Open(const proto::Job& job,
                                          const std::filesystem::path& folder,
                                          const std::string& load) {
  Tokenizer tokenizer;
  const auto input = std::ranges::find_if(job.input(), &proto::Input::has_tokens);
  if (input == job.input().end()) return tokenizer;
  if (input->tokens().format() == proto::Tokens::CHARACTERS) {
    TROUPE_ASSIGN_OR_RETURN(const auto weights, SafetensorsReader::OpenModel(load));
    const absl::StatusOr<Numbering> stored = Numbering::From(weights->metadata());
    TROUPE_RETURN_IF_ERROR(Annotate(stored.status(), load));
    tokenizer.pieces_ = stored->characters;
    if (!tokenizer.pieces_.empty()) return tokenizer;
    TROUPE_ASSIGN_OR_RETURN(const std::unique_ptr<Dataset> dataset, Dataset::Open(job, folder));
    tokenizer.pieces_ = dataset->numbering().characters;
  } else if (input->tokens().format() == proto::Tokens::BYTES) {
    for (int byte = 0; byte <= UINT8_MAX; ++byte)
      tokenizer.pieces_.emplace_back(1, static_cast<char>(byte));
  }
  return tokenizer;
}

absl::StatusOr<std::vector<int64_t>> Tokenizer::Encode(std::string_view text) const {
  std::vector<int64_t> ids;
  if (pieces_.empty()) {
    for (const std::string_view word :
         absl::StrSplit(text, absl::ByAnyChar(" ,\n"), absl::SkipEmpty())) {
      if (absl::SimpleAtoi(word, &ids.emplace_back())) continue;
      return Refusal("the job reads token ids, so the prompt must be numbers, not '", word, "'");
    }
  }
  for (size_t offset = 0; offset < text.size() && !pieces_.empty();) {
    const auto piece = std::ranges::find_if(
        pieces_, [&](const std::string& known) { return text.substr(offset).starts_with(known); });
    if (piece == pieces_.end()) {
      return Refusal("the prompt has a character that the job's text lacks, at the start of \"",
                     text.substr(offset), "\"");
    }
    ids.push_back(piece - pieces_.begin());
    offset += piece->size();
  }
  const auto line_end = std::ranges::find(pieces_, "\n");
  if (ids.empty()) ids.push_back(line_end == pieces_.end() ? 0 : line_end - pieces_.begin());
  return ids;
}

std::string Tokenizer::Decode(std::span<const int64_t> ids) const {
  std::string text;
  for (const int64_t id : ids) text += pieces_.empty() ? absl::StrCat(" ", id) : pieces_[id];
  return text;
}

}  // namespace troupe
