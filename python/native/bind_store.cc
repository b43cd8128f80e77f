#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kvkeep/store.h"
#include "native/bind_tiers.h"
#include "native/bindings.h"

namespace kvkeep::python {
namespace {

// Keeps Python's buffers where they are. It needs the GIL to end.
class HeldBuffers {
 public:
  HeldBuffers() = default;
  HeldBuffers(const HeldBuffers&) = delete;
  HeldBuffers& operator=(const HeldBuffers&) = delete;
  ~HeldBuffers() { Release(); }

  template <typename Byte>
  std::vector<std::span<Byte>> Hold(nb::handle iterable) {
    constexpr bool kRead = std::is_const_v<Byte>;
    std::vector<std::span<Byte>> spans;
    for (const nb::handle buffer : iterable) {
      Py_buffer& view = views_.emplace_back();
      if (PyObject_GetBuffer(buffer.ptr(), &view, kRead ? PyBUF_SIMPLE : PyBUF_WRITABLE) != 0) {
        views_.pop_back();
        PyErr_Clear();
        RaiseBadArgument(kRead ? "a value" : "a buffer",
                         kRead ? "must be contiguous bytes, such as a memoryview or a NumPy array"
                               : "must be contiguous and writable, such as a bytearray");
      }
      spans.emplace_back(static_cast<Byte*>(view.buf), view.len);
    }
    return spans;
  }

  void Release() {
    for (Py_buffer& view : std::exchange(views_, {})) PyBuffer_Release(&view);
  }

 private:
  std::deque<Py_buffer> views_;
};

struct BoundOperation {
  // Once it is done, the buffers may be resized or closed.
  bool Settle(bool done) {
    if (done) buffers.Release();
    return done;
  }

  HeldBuffers buffers;
  std::optional<StoreOperation> operation;  // After them, so that it ends first.
  bool is_write = false;
};

using OperationPointer = std::shared_ptr<BoundOperation>;

// The GIL guards it. A call that lets go of the GIL takes its own pointer to the store first.
struct BoundStore {
  std::shared_ptr<Store> Open() const {
    if (!store) Raise({ErrorCode::kUnavailable, "the store is closed"});
    if (getpid() != pid) {
      Raise({ErrorCode::kUnavailable, "a store's threads do not survive a fork: open another"});
    }
    return store;
  }

  // An operation that Python has forgotten is kept here until it is done. They mostly end in order,
  // so looking at a few for each new one keeps up.
  OperationPointer Keep(OperationPointer started) {
    for (int i = 0; i < 4 && !pending.empty(); ++i) {
      OperationPointer oldest = std::move(pending.front());
      pending.pop_front();
      if (!oldest->Settle(oldest->operation->done())) pending.push_back(std::move(oldest));
    }
    pending.push_back(started);
    return started;
  }

  std::shared_ptr<Notices> notices;
  std::shared_ptr<Store> store;
  std::deque<OperationPointer> pending;
  pid_t pid = getpid();
};

BoundStore OpenStore(const nb::dict& arguments) {
  auto notices = std::make_shared<Notices>();
  const StoreOptions options{
      .tiers = TiersOf(arguments["tiers"]),
      .cache_ttl = Argument(arguments, "cache_ttl_seconds").Duration(),
      .cache_quota_bytes = QuotasOf(arguments["cache_quota_bytes"]),
      .on_notice = [notices](std::string_view notice) { notices->Add(notice); }};
  return {notices, WithoutGil([&] { return Store::Open(options); })};
}

std::string BytesOrText(nb::handle value, const char* name) {
  if (!nb::isinstance<nb::bytes>(value)) {
    return Argument(value, name).As<std::string>("bytes or a string");
  }
  const auto bytes = nb::borrow<nb::bytes>(value);
  return {bytes.c_str(), bytes.size()};
}

StoreScope ScopeOf(const nb::tuple& fields) {
  StoreScope scope{.owner = Argument(nb::handle(fields[0]), "owner").String(),
                   .name_space = BytesOrText(fields[1], "namespace")};
  if (const Argument token(nb::handle(fields[2]), "token"); token.given())
    scope.token = token.String();
  return scope;
}

std::vector<std::string> KeysOf(nb::handle iterable) {
  if (nb::isinstance<nb::str>(iterable) || nb::isinstance<nb::bytes>(iterable)) {
    RaiseBadArgument("keys", "must be a list of keys, and not one key");
  }
  std::vector<std::string> keys;
  for (const nb::handle key : iterable) {
    keys.push_back(BytesOrText(key, "a key"));
    if (keys.size() > kMaxStoreBatchKeys) break;  // Enough to be refused.
  }
  return keys;
}

template <auto Method>
OperationPointer CallOnKeys(BoundStore& self, const nb::tuple& scope, nb::handle keys) {
  auto bound = std::make_shared<BoundOperation>();
  bound->operation = OrRaise(((*self.Open()).*Method)(ScopeOf(scope), KeysOf(keys)));
  return self.Keep(std::move(bound));
}

OperationPointer Read(BoundStore& self, const nb::tuple& scope, nb::handle keys, nb::handle into) {
  auto bound = std::make_shared<BoundOperation>();
  auto buffers = bound->buffers.Hold<std::byte>(into);
  bound->operation = OrRaise(self.Open()->Read(ScopeOf(scope), KeysOf(keys), std::move(buffers)));
  return self.Keep(std::move(bound));
}

OperationPointer Write(BoundStore& self, const nb::tuple& scope, nb::handle keys, nb::handle from) {
  auto bound = std::make_shared<BoundOperation>();
  auto values = bound->buffers.Hold<const std::byte>(from);
  bound->operation = OrRaise(self.Open()->Write(ScopeOf(scope), KeysOf(keys), std::move(values)));
  bound->is_write = true;
  return self.Keep(std::move(bound));
}

void Close(BoundStore& self) {
  if (getpid() != self.pid) {
    // A forked child would wait for ever for threads that it does not have, so it lets it all be.
    static auto* const inherited = new std::deque<BoundStore>();
    inherited->push_back(self);
    return;
  }
  std::shared_ptr<Store> store = std::move(self.store);
  const std::deque<OperationPointer> pending = std::exchange(self.pending, {});
  {
    const nb::gil_scoped_release release;
    for (const OperationPointer& bound : pending) {
      if (bound->is_write) bound->operation->Wait();
      bound->operation->Cancel();
    }
    store.reset();
  }
  for (const OperationPointer& bound : pending) bound->Settle(true);
}

bool Wait(BoundOperation& self, double seconds) {
  const std::chrono::milliseconds time(static_cast<int64_t>(1000 * seconds));
  return self.Settle(WithoutGil([&] { return Result<bool>(self.operation->WaitFor(time)); }));
}

}  // namespace

void BindStore(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("open_store", OpenStore);
  nb::class_<BoundStore>(module, "Store")
      .def("lookup", CallOnKeys<&Store::LookUp>, nb::arg(), any)
      .def("renew", CallOnKeys<&Store::Renew>, nb::arg(), any)
      .def("read", Read, nb::arg(), any, any)
      .def("write", Write, nb::arg(), any, any)
      .def("stats",
           [](BoundStore& self) {
             const StoreStats stats = self.Open()->stats();
             return nb::make_tuple(stats.lookups, stats.reads, stats.writes, stats.read_bytes,
                                   stats.written_bytes);
           })
      .def(
          "tier_stats",
          [](BoundStore& self) {
            return TierStatsOf(WithoutGil([store = self.Open()] { return store->GetTierStats(); }));
          })
      .def("flush",
           [](BoundStore& self) { WithoutGil([store = self.Open()] { return store->Flush(); }); })
      .def(
          "erase",
          [](BoundStore& self, nb::handle name) {
            const std::string owner = Argument(name, "owner").String();
            const auto report =
                WithoutGil([&, store = self.Open()] { return store->Erase(owner); });
            return std::pair(report.erased_tiers, report.pending_tiers);
          },
          any)
      .def(
          "issue_token",
          [](BoundStore& self, nb::handle name, nb::handle quota) {
            const std::string owner = Argument(name, "owner").String();
            const int64_t bytes = Argument(quota, "quota_bytes").Bytes();
            const OwnerToken token =
                WithoutGil([&, store = self.Open()] { return store->IssueToken(owner, bytes); });
            return std::pair(token.text, token.epoch);
          },
          any, any)
      .def("take_notices", [](BoundStore& self) { return self.notices->Take(); })
      .def("close", Close);

  nb::class_<BoundOperation>(module, "Operation")
      .def("done", [](BoundOperation& self) { return self.Settle(self.operation->done()); })
      .def("wait", Wait)
      .def("outcomes",
           [](BoundOperation& self) {
             const std::span<const StoreOutcome> outcomes = self.operation->Wait();
             return nb::bytes(outcomes.data(), outcomes.size());
           })
      .def("cancel",
           [](BoundOperation& self) {
             WithoutGil([&] {
               self.operation->Cancel();
               return Status();
             });
             self.Settle(true);
           })
      .def("seconds", [](BoundOperation& self) { return self.operation->seconds(); });
}

}  // namespace kvkeep::python
