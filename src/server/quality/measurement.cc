#include "server/quality/measurement.h"

#include <fmt/format.h>

#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <string>

#include "lib/base/files.h"
#include "lib/base/home.h"

namespace kvkeep::quality {
namespace {

constexpr int kRecordVersion = 1;
constexpr size_t kMaxRecordBytes = 65'536;

Result<std::filesystem::path> RecordPath(const Digest& key) {
  return HomeDirectory().map(
      [&](const std::filesystem::path& home) { return home / "quality" / ToHex(key); });
}

// A record is "VERSION SEAL KL AGREEMENT PERPLEXITY REFERENCE_PERPLEXITY FORMAT...".
std::string Figures(const Measurement& measurement) {
  std::string figures = fmt::format("{} {} {} {}", measurement.kl, measurement.top_token_agreement,
                                    measurement.perplexity, measurement.reference_perplexity);
  for (const KvFormat format : measurement.formats) figures += " " + KvFormatName(format);
  return figures;
}

// Ties the figures to their key, so that a record that is damaged or misplaced does not match.
std::string Seal(const Digest& key, const Measurement& measurement) {
  return ToHex(Hasher().Add("key", key).Add("figures", Figures(measurement)).Finish());
}

}  // namespace

std::optional<Measurement> Recall(const Digest& key) {
  const Result<std::string> record = RecordPath(key).and_then(
      [](const std::filesystem::path& path) { return ReadSmallFile(path, kMaxRecordBytes); });
  std::istringstream words(record.value_or(""));
  int version = 0;
  std::string seal;
  words >> version >> seal;
  Measurement measurement;
  std::string word;
  for (double* figure : {&measurement.kl, &measurement.top_token_agreement, &measurement.perplexity,
                         &measurement.reference_perplexity}) {
    words >> word;
    *figure = std::strtod(word.c_str(), nullptr);  // A stream would not read "inf".
  }
  while (words >> word) measurement.formats.push_back(ParseKvFormat(word).value_or(KvFormat()));
  if (version != kRecordVersion || seal != Seal(key, measurement)) return std::nullopt;
  return measurement;
}

Status Remember(const Digest& key, const Measurement& measurement) {
  return RecordPath(key).and_then([&](const std::filesystem::path& path) {
    return WritePrivateFile(
        path,
        fmt::format("{} {} {}\n", kRecordVersion, Seal(key, measurement), Figures(measurement)),
        IfPresent::kReplace);
  });
}

}  // namespace kvkeep::quality
