#include "lib/manager/erasures.h"

#include <fmt/format.h>

#include <utility>

namespace kvkeep {

Erasures::Erasures(bool has_ram, std::vector<SlowTier*> tiers)
    : has_ram_(has_ram), tiers_(std::move(tiers)) {}

void Erasures::Watch(Callback done, Instant now) {
  if (watches_.empty()) poll_at_ = now + kErasurePollInterval;
  Watched& watched = watches_.emplace_back(Watched{std::move(done), now + kErasureWait});
  for (SlowTier* tier : tiers_) watched.tickets.push_back(tier->writer.RequestUpkeep());
}

// Tickets and deadlines both rise, so erasures fall due in order.
void Erasures::ReportDue(Instant now) {
  std::erase_if(overdue_, [&](const auto& entry) {
    const SlowTier& tier = *tiers_[entry.first];
    if (tier.writer.upkeep(entry.second) != TierWriter::Upkeep::kDone) return false;
    tier.link.context().notify(
        fmt::format("The {} cache has finished its pending erasures.", tier.link.name()));
    return true;
  });
  for (; !watches_.empty(); watches_.pop_front()) {
    const Watched& watched = watches_.front();
    bool waiting = false;
    for (size_t i = 0; i < tiers_.size() && now < watched.until; ++i) {
      if (tiers_[i]->writer.upkeep(watched.tickets[i]) != TierWriter::Upkeep::kWaiting) continue;
      waiting = true;
      if (now >= poll_at_) tiers_[i]->writer.RequestUpkeep();
    }
    if (waiting) {
      if (now >= poll_at_) poll_at_ = now + kErasurePollInterval;
      return;
    }
    Report(watched);
  }
}

void Erasures::Report(const Watched& watched) {
  ErasureReport report;
  report.erased_tiers.emplace_back("pool");
  if (has_ram_) report.erased_tiers.emplace_back("ram");
  for (size_t i = 0; i < tiers_.size(); ++i) {
    const SlowTier& tier = *tiers_[i];
    const bool done = tier.writer.upkeep(watched.tickets[i]) == TierWriter::Upkeep::kDone;
    (done ? report.erased_tiers : report.pending_tiers).push_back(tier.link.name());
    if (done) continue;
    overdue_[i] = watched.tickets[i];
    tier.link.context().notify(fmt::format("An erasure is pending in the {} cache: {}",
                                           tier.link.name(),
                                           tier.writer.WhyNotDone(watched.tickets[i])));
  }
  watched.done(report);
}

}  // namespace kvkeep
