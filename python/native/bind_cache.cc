#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "kvkeep/paged_cache.h"
#include "native/bind_tiers.h"
#include "native/bindings.h"

namespace kvkeep::python {
namespace {

struct BoundCache {
  std::unique_ptr<Notices> notices;
  std::unique_ptr<PagedCache> cache;
};

Location CacheLocationOf(const Argument& gpu) {
  return gpu.given() ? Location{Location::Kind::kCuda, gpu.Integer()} : Location();
}

BoundCache OpenCache(const Layout& layout, const nb::dict& arguments) {
  auto notices = std::make_unique<Notices>();
  const auto constants = Argument(arguments, "kv_constants").As<nb::bytes>("bytes");
  PagedCacheOptions options{
      .model_identity = Argument(arguments, "model_identity").String(),
      .kv_cache_bytes = Argument(arguments, "kv_cache_bytes").Bytes(),
      .location = CacheLocationOf(Argument(arguments, "gpu")),
      .threads = Argument(arguments, "threads").Integer(),
      .tiers = TiersOf(arguments["tiers"]),
      .kv_constants = {constants.c_str(), constants.size()},
      .enable_prefix_caching = Argument(arguments, "enable_prefix_caching").Flag(),
      .cache_ttl = Argument(arguments, "cache_ttl_seconds").Duration(),
      .numerics_id = Argument(arguments, "numerics_id").String(),
      .on_notice = [sink = notices.get()](std::string_view notice) { sink->Add(notice); }};
  options.cache_quota_bytes = QuotasOf(arguments["cache_quota_bytes"]);
  return {std::move(notices), WithoutGil([&] { return PagedCache::Create(layout, options); })};
}

std::vector<int32_t> IntegersOf(nb::handle iterable, const char* name) {
  std::vector<int32_t> integers;
  for (const nb::handle each : iterable) integers.push_back(Argument(each, name).Integer());
  return integers;
}

nb::tuple Allocate(BoundCache& self, const nb::dict& arguments) {
  const std::vector<Token> tokens = IntegersOf(arguments["tokens"], "a token");
  const SequenceOptions options{
      .tenant = Argument(arguments, "tenant").String(),
      .cache_salt = Argument(arguments, "cache_salt").String(),
      .resume_points = IntegersOf(arguments["resume_points"], "a resume point")};
  const Allocation allocation = WithoutGil([&] { return self.cache->Allocate(tokens, options); });
  nb::dict restored;
  for (const auto& [tier, count] : allocation.restored_tokens) restored[tier.c_str()] = count;
  return nb::make_tuple(static_cast<uint64_t>(allocation.id), allocation.cached_tokens, restored);
}

PagedStep BeginStep(BoundCache& self, const std::vector<std::pair<uint64_t, nb::object>>& shares,
                    uintptr_t stream) {
  std::vector<StepPart> parts;
  parts.reserve(shares.size());
  for (const auto& [id, tokens] : shares) {
    parts.push_back({SequenceId{id}, Argument(tokens, "a count of tokens").Integer()});
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python knows a stream only by its address.
  return WithoutGil([&] { return self.cache->BeginStep(parts, reinterpret_cast<void*>(stream)); });
}

nb::tuple StatsOf(BoundCache& self) {
  const PagedCacheStats stats = WithoutGil([&] { return self.cache->stats(); });
  nb::dict record;
  record["sequences"] = stats.sequences;
  record["capacity_bytes"] = stats.capacity_bytes;
  record["free_bytes"] = stats.free_bytes;
  record["cached_bytes"] = stats.cached_bytes;
  record["held_bytes"] = stats.held_bytes;
  record["checkpoint_bytes"] = stats.checkpoint_bytes;
  record["computed_tokens"] = stats.computed_tokens;
  record["prefix_cache_queries"] = stats.prefix_cache_queries;
  record["prefix_cache_hits"] = stats.prefix_cache_hits;
  return nb::make_tuple(record, TierStatsOf(stats.tiers));
}

void Append(PagedStep& step, const nb::dict& arguments) {
  const int32_t layer = Argument(arguments, "layer").Integer();
  const HeldInput keys = HoldInput(arguments["keys"], "keys");
  const HeldInput values = HoldInput(arguments["values"], "values");
  WithoutGil([&] { return step.Append(layer, keys.view, values.view); });
}

// [sequence][block] Each page's address and size, which is 0 for a hole.
nb::list MapLayer(PagedStep& step, nb::handle index) {
  const int32_t layer = Argument(index, "layer").Integer();
  nb::list sequences;
  for (const LayerPages& pages : WithoutGil([&] { return step.MapLayer(layer); })) {
    nb::list blocks;
    for (const std::span<std::byte> page : pages) {
      blocks.append(nb::make_tuple(reinterpret_cast<uintptr_t>(page.data()), page.size()));
    }
    sequences.append(blocks);
  }
  return sequences;
}

// One axis of uint8, where it lies. It is read-only if `Byte` is const, and None if it is empty.
template <typename Byte>
nb::object ArrayOf(std::span<Byte> bytes, const Location& location, nb::handle owner) {
  if (bytes.empty()) return nb::none();
  using Element = std::conditional_t<std::is_const_v<Byte>, const uint8_t, uint8_t>;
  const bool on_gpu = location.kind == Location::Kind::kCuda;
  return nb::cast(nb::ndarray<nb::array_api, Element>(
      reinterpret_cast<Element*>(bytes.data()), {bytes.size()}, owner, {}, nb::dtype<uint8_t>(),
      on_gpu ? nb::device::cuda::value : nb::device::cpu::value, location.index));
}

// [sequence] The arrays before and after. They keep the pool's memory, so one that outlives its
// cache cannot crash the interpreter.
nb::list MapState(PagedStep& step, nb::handle index, nb::handle gpu) {
  using Memory = std::shared_ptr<const void>;
  const int32_t layer = Argument(index, "state_layer").Integer();
  const Location location = CacheLocationOf(Argument(gpu, "gpu"));
  const nb::capsule owner(new Memory(WithoutGil([&] { return step.HoldMemory(); })),
                          [](void* memory) noexcept { delete static_cast<Memory*>(memory); });
  nb::list states;
  for (const LayerState& state : WithoutGil([&] { return step.MapState(layer); })) {
    states.append(nb::make_tuple(ArrayOf(state.before, location, owner),
                                 ArrayOf(state.after, location, owner)));
  }
  return states;
}

void Attend(PagedStep& step, const nb::dict& arguments) {
  const int32_t layer = Argument(arguments, "layer").Integer();
  const HeldInput queries = HoldInput(arguments["queries"], "queries");
  const HeldOutput outputs = HoldOutput(arguments["outputs"], "outputs");
  AttendOptions options{
      .soft_cap = static_cast<float>(Argument(arguments, "soft_cap").Number()),
      .max_alibi_bias = static_cast<float>(Argument(arguments, "max_alibi_bias").Number()),
      .sinks = Argument(arguments, "sinks").Numbers()};
  if (const Argument scale(arguments, "scale"); scale.given()) options.scale = scale.Number();
  WithoutGil([&] { return step.Attend(layer, queries.view, outputs.view, options); });
}

// Each sequence's first position and tokens. Only for a step that no other thread has seen yet.
nb::list PartsOf(const PagedStep& step) {
  nb::list parts;
  for (const StepSequence& sequence : step.parts()) {
    parts.append(nb::make_tuple(sequence.first_position,
                                std::vector(sequence.tokens.begin(), sequence.tokens.end())));
  }
  return parts;
}

}  // namespace

void BindCache(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  module.def("open_cache", OpenCache);
  nb::class_<BoundCache>(module, "Cache")
      .def("allocate", Allocate)
      .def("extend",
           [](BoundCache& self, uint64_t id, nb::handle more) {
             const std::vector<Token> tokens = IntegersOf(more, "a token");
             WithoutGil([&] { return self.cache->Extend(SequenceId{id}, tokens); });
           })
      .def("fork",
           [](BoundCache& self, uint64_t id) {
             return static_cast<uint64_t>(
                 WithoutGil([&] { return self.cache->Fork(SequenceId{id}); }));
           })
      // It fails only if the sequence is gone already, with its cache.
      .def(
          "free",
          [](BoundCache& self, uint64_t id) { std::ignore = self.cache->Free(SequenceId{id}); },
          without_gil)
      .def("length",
           [](BoundCache& self, uint64_t id) {
             const auto length = WithoutGil([&] { return self.cache->Length(SequenceId{id}); });
             return nb::make_tuple(length.tokens, length.computed_tokens, length.chunk_end);
           })
      .def("begin_step", BeginStep)
      .def("flush",
           [](BoundCache& self, nb::handle seconds) {
             const auto timeout = Argument(seconds, "timeout_seconds").Duration();
             WithoutGil([&] { return self.cache->Flush(timeout); });
           })
      .def("erase",
           [](BoundCache& self, const std::string& tenant) {
             const ErasureReport report = WithoutGil([&] { return self.cache->Erase(tenant); });
             return std::pair(report.erased_tiers, report.pending_tiers);
           })
      .def("reset_prefix_cache",
           [](BoundCache& self) { WithoutGil([&] { return self.cache->ResetPrefixCache(); }); })
      .def("stats", StatsOf)
      .def("take_notices", [](BoundCache& self) { return self.notices->Take(); })
      .def("close", [](BoundCache& self) { self.cache->Close(); }, without_gil);

  nb::class_<PagedStep>(module, "Step")
      .def("parts", PartsOf)
      .def("append", Append)
      .def("map_layer", MapLayer, nb::arg().none())
      .def("map_state", MapState, nb::arg().none(), nb::arg().none())
      .def("attend", Attend)
      .def("commit", [](PagedStep& step) { WithoutGil([&] { return step.Commit(); }); })
      .def("abort", &PagedStep::Abort, without_gil);
}

}  // namespace kvkeep::python
