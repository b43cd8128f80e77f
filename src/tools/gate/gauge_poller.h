// Reads the upstream's gauge again and again, one call at a time. It borrows the client, and is
// used only on the client's thread.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "lib/base/instant.h"
#include "tools/client/http_client.h"
#include "tools/gate/gauge.h"

namespace kvkeep {

class GaugePoller {
 public:
  // Gets nothing if the gauge could not be read, or not before the last reading went stale.
  using OnReading = std::function<void(const std::optional<GaugeReading>&)>;

  // Tries each of `places` in turn, and stays with one for as long as it has the gauge.
  GaugePoller(HttpClient& client, std::vector<HttpCall> places, std::chrono::milliseconds interval,
              OnReading on_reading);

  Instant due_at() const { return due_at_; }
  void StartIfDue(Instant now);

 private:
  void Finish(const HttpOutcome& outcome);
  void NoteFailure(const HttpOutcome& outcome);

  HttpClient& client_;
  std::vector<HttpCall> places_;
  std::chrono::milliseconds interval_;
  OnReading on_reading_;

  size_t place_ = 0;
  Instant due_at_;  // The end of time while a call is under way.
  std::string page_;
  size_t failures_in_a_row_ = 0;
};

}  // namespace kvkeep
