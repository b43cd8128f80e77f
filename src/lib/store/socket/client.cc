#include "lib/store/socket/client.h"

#include <fmt/format.h>

#include <algorithm>

namespace kvkeep::ipc {
namespace {

using namespace std::chrono_literals;

// Beyond the daemon's own waits for an erasure, and for Valkey's word on a secret.
constexpr std::chrono::seconds kErasureTime = 8s;
constexpr std::chrono::seconds kAnswerTime = 2s;

tl::unexpected<Error> Malformed() { return Fail(ErrorCode::kIo, "its answer is malformed"); }

// Empty unless the loan lies within the memory, and is for one of the call's `count` blocks.
std::span<std::byte> LentBytes(const Connection& connection, const Loan& loan, size_t count) {
  const std::span<std::byte> memory = connection.memory->bytes();
  const bool valid = loan.index < count && loan.offset <= memory.size() &&
                     loan.bytes <= memory.size() - loan.offset;
  return valid ? memory.subspan(loan.offset, loan.bytes) : std::span<std::byte>();
}

}  // namespace

Client::Client(const std::filesystem::path& path, std::chrono::milliseconds timeout,
               Connections::Acceptor accept)
    : timeout_(timeout), connections_(path, std::move(accept)) {}

Status Client::CheckDaemon() {
  Result<Connection> connection = connections_.Take(After(0s));
  if (connection) connections_.Return(std::move(*connection));
  if (connection || connection.error().code == ErrorCode::kUnavailable) return {};
  return Named(connection.error());
}

Result<std::optional<OwnerGrant>> Client::Authorize(Credential credential, Deadline deadline) {
  return Ask(
      Call::kAuthorize, deadline,
      [&](Encoder& out) { out.Add(credential.is_token).AddText(credential.text); },
      [](Decoder& in) {
        return in.TakeFlag() ? std::optional(in.Take<OwnerGrant>()) : std::nullopt;
      });
}

Result<std::vector<bool>> Client::Contains(std::span<const BlockName> names, Recency recency,
                                           Deadline deadline) {
  std::vector<bool> present(names.size());
  // From the end, so that the first is the most recent.
  for (size_t end = names.size(); end > 0;) {
    const size_t count = std::min(end, kMaxNamesInCall);
    end -= count;
    const auto flags = Ask(
        Call::kContains, deadline,
        [&](Encoder& out) {
          out.Add(recency == Recency::kRenew).AddList(names.subspan(end, count));
        },
        [](Decoder& in) { return in.TakeList<uint8_t>(); });
    if (!flags) return Fail(flags.error());
    if (flags->size() != count) return Named(Malformed().value());
    for (size_t i = 0; i < count; ++i) present[end + i] = (*flags)[i] != 0;
  }
  return present;
}

Status Client::Read(std::span<const BlockName> names, Deadline deadline, const Found& found) {
  for (size_t begin = 0; begin < names.size(); begin += kMaxNamesInCall) {
    const auto some = names.subspan(begin, std::min(names.size() - begin, kMaxNamesInCall));
    Status read = ReadSome(some, deadline,
                           [&](size_t i, const StoredBlock& block) { found(begin + i, block); });
    if (!read) return read;
  }
  return {};
}

Status Client::ReadSome(std::span<const BlockName> names, Deadline deadline, const Found& found) {
  Status rest;  // Why the blocks that it did not lend may be there all the same.
  const auto finish = [&](Connection& connection, Decoder& reply) -> Status {
    rest = reply.TakeStatus();
    for (const Loan& loan : reply.TakeList<Loan>()) {
      const std::span<const std::byte> payload = LentBytes(connection, loan, names.size());
      if (payload.empty()) return Malformed();
      found(loan.index, {names[loan.index], loan.used_at, loan.seal, payload});
    }
    return connection.channel.Send({}, deadline);  // Ends the loans.
  };
  return Converse(
             Call::kRead, deadline, [&](Encoder& out) { out.AddList(names); }, finish)
      .and_then([&] { return rest ? rest : Named(rest.error()); });
}

Result<std::vector<StoreOutcome>> Client::Write(std::span<const NewBlock> blocks,
                                                int64_t quota_bytes, Deadline deadline,
                                                const Sealer& seal) {
  std::vector<StoreOutcome> outcomes;
  const auto finish = [&](Connection& connection, Decoder& reply) -> Status {
    std::vector<FilledLoan> filled;
    for (const Loan& loan : reply.TakeList<Loan>()) {
      const std::span<std::byte> payload = LentBytes(connection, loan, blocks.size());
      if (payload.empty() || std::ssize(payload) != blocks[loan.index].bytes) return Malformed();
      // After a long stop of this process, the place may be another value's.
      if (!connection.channel.IsQuiet()) {
        return Fail(ErrorCode::kUnavailable, "it closed the connection");
      }
      const std::optional<Seal> sealed = seal(loan.index, payload);
      filled.push_back({sealed.value_or(Seal()), static_cast<uint8_t>(!sealed)});
    }
    Result<Decoder> last =
        connection.channel.Send(Encoder().AddList<FilledLoan>(filled), deadline).and_then([&] {
          return connection.channel.Receive(deadline);
        });
    if (!last) return Fail(last.error());
    outcomes = last->TakeList<StoreOutcome>();
    const auto known = [](StoreOutcome one) { return static_cast<size_t>(one) < kStoreOutcomes; };
    if (outcomes.size() != blocks.size() || !std::ranges::all_of(outcomes, known)) {
      return Malformed();
    }
    return {};
  };
  const auto write = [&](Encoder& out) { out.Add(quota_bytes).AddList(blocks); };
  return Converse(Call::kWrite, deadline, write, finish).map([&] { return std::move(outcomes); });
}

Status Client::Remove(const BlockName& name, Deadline deadline) {
  return Converse(Call::kRemove, deadline, [&](Encoder& out) { out.Add(name); }, {});
}

Status Client::Renew(std::span<const BlockName> names, Deadline deadline) {
  Status status;
  while (status && !names.empty()) {
    const auto last = names.last(std::min(names.size(), kMaxNamesInCall));
    status = Converse(Call::kRenew, deadline, [&](Encoder& out) { out.AddList(last); }, {});
    // The parts overlap by a name, so that the daemon learns that they are one chain.
    names = names.first(last.size() < names.size() ? names.size() - last.size() + 1 : 0);
  }
  return status;
}

Status Client::Flush() {
  return Converse(Call::kFlush, After(kMaxFlushTime + kAnswerTime), {}, {});
}

Result<ErasureReport> Client::Erase(const std::string& owner) {
  return Ask(
      Call::kErase, After(kErasureTime), [&](Encoder& out) { out.AddText(owner); },
      [](Decoder& in) { return ErasureReport{in.TakeTexts(), in.TakeTexts()}; });
}

Result<OwnerToken> Client::IssueToken(const std::string& owner, int64_t quota_bytes) {
  return Ask(
      Call::kIssueToken, After(kAnswerTime),
      [&](Encoder& out) { out.AddText(owner).Add(quota_bytes); },
      [](Decoder& in) { return OwnerToken{in.TakeText(), in.Take<int64_t>()}; });
}

Result<std::vector<TierStats>> Client::GetTierStats() {
  return Ask(
      Call::kTierStats, After(kAnswerTime), [](Encoder&) {},
      [](Decoder& in) { return in.TakeTierStats(); });
}

Status Client::Converse(Call call, Deadline deadline, const std::function<void(Encoder&)>& write,
                        const std::function<Status(Connection&, Decoder&)>& finish) {
  Result<Connection> connection = connections_.Take(deadline);
  if (!connection) return Named(connection.error());
  // The daemon gets less time than we have, so that what it finds by then still counts.
  const auto left = std::chrono::floor<std::chrono::microseconds>(
      (deadline - std::chrono::steady_clock::now()) / 4 * 3);
  Encoder request;
  request.Add(call).Add(left);
  if (write) write(request);
  Channel& channel = connection->channel;
  Result<Decoder> reply =
      channel.Send(request, deadline).and_then([&] { return channel.Receive(deadline); });
  if (!reply) return Named(reply.error());
  const Status answered = reply->TakeStatus();
  if (answered && finish) {
    if (Status finished = finish(*connection, *reply); !finished) return Named(finished.error());
  }
  if (!reply->whole()) return Named(Malformed().value());
  connections_.Return(std::move(*connection));
  return answered ? answered : Named(answered.error());
}

Deadline Client::After(std::chrono::seconds wait) const {
  return std::chrono::steady_clock::now() + wait + timeout_;
}

tl::unexpected<Error> Client::Named(const Error& error) const {
  return Fail(error.code,
              fmt::format("the store at {}: {}", connections_.path().native(), error.message));
}

}  // namespace kvkeep::ipc
