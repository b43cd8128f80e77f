// Usage: restore_benchmark FOLDER
//
// How fast an Engine restores 2,048-token prompts from a disk tier in a new folder within FOLDER,
// beside the two things that limit it: direct reads of the same files, and the cipher. A restore is
// timed from Submit to the first token. The model computes nothing, so that time is all the
// cache's: hashing, look-up, eviction, reading, decrypting and waking.
#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <thread>

#include "kvkeep/engine.h"
#include "lib/base/check.h"
#include "lib/base/instant.h"
#include "lib/memory/buffer.h"
#include "lib/store/cipher.h"
#include "lib/store/disk/file.h"

namespace kvkeep {
namespace {

namespace fs = std::filesystem;

constexpr int kRounds = 9;
constexpr int32_t kPromptTokens = 2048;
constexpr int32_t kPromptBlocks = kPromptTokens / kDefaultBlockTokens;
// Between the start of a server and its first request. The pool is made resident meanwhile.
constexpr std::chrono::milliseconds kPause{100};
constexpr int64_t kMebibyte = int64_t{1} << 20;

struct Shape {
  const char* name;
  int32_t layers;
  int32_t kv_heads;
  int32_t head_size;
  int32_t prompts;  // On disk. The pool holds one.
};

constexpr std::array kShapes = {Shape{"SmolLM2-135M", 30, 3, 64, 6},
                                Shape{"Qwen3-0.6B", 28, 8, 128, 3}};

class IdleExecutor final : public Executor {
 public:
  explicit IdleExecutor(const Shape& shape)
      : info_{.layout = Layout::Create({static_cast<size_t>(shape.layers),
                                        {shape.kv_heads, shape.head_size, shape.head_size}})
                            .value(),
              .vocab_size = shape.prompts,
              .max_model_len = 2 * kPromptTokens,
              .max_step_tokens = kPromptTokens,
              .max_step_sequences = 1},
        logits_(info_.vocab_size) {}

  const ModelInfo& info() const override { return info_; }

  Result<std::vector<std::span<const float>>> Execute(std::span<const StepSequence> step) override {
    return std::vector<std::span<const float>>(step.front().wants_logits ? 1 : 0, logits_);
  }

 private:
  const ModelInfo info_;
  const std::vector<float> logits_;
};

class OutcomeDecoder final : public Decoder {
 public:
  struct Answer {
    Instant first_token_at;
    Outcome outcome;
  };

  std::future<Answer> answer() { return answer_.get_future(); }

  Choice Next(std::span<const float> /*logits*/) override {
    first_token_at_ = Engine::Clock::now();
    return {.stop = true};
  }
  void Finish(const Outcome& outcome) override { answer_.set_value({first_token_at_, outcome}); }

 private:
  Instant first_token_at_;
  std::promise<Answer> answer_;
};

double GigabytesPerSecond(int64_t bytes, Seconds time) {
  return 1e-9 * static_cast<double>(bytes) / time.count();
}

// Shares out the tasks from 0 to `count`. Each thread has `buffer_bytes` of huge pages, in memory
// before the clock starts.
double RateOfTasks(int threads, int64_t count, int64_t task_bytes, int64_t buffer_bytes,
                   const std::function<void(int64_t, std::span<std::byte>)>& task) {
  std::vector<kernels::Buffer> buffers;
  for (int i = 0; i < threads; ++i) {
    const int64_t whole_pages = (buffer_bytes + 2 * kMebibyte - 1) / (2 * kMebibyte);
    std::ranges::fill(buffers.emplace_back(whole_pages * 2 * kMebibyte).bytes(), std::byte{0});
  }
  std::atomic<int64_t> next = 0;
  const Instant start = Engine::Clock::now();
  {
    std::vector<std::jthread> workers;
    workers.reserve(buffers.size());
    for (const kernels::Buffer& buffer : buffers) {
      workers.emplace_back([&] {
        for (int64_t i = next++; i < count; i = next++) task(i, buffer.bytes().first(buffer_bytes));
      });
    }
  }
  return GigabytesPerSecond(count * task_bytes, Engine::Clock::now() - start);
}

class Workload {
 public:
  Workload(const Shape& shape, const fs::path& folder)
      : shape_(shape), executor_(shape), block_bytes_(executor_.info().layout.RowBytes()) {
    options_.kv_cache_bytes = (kPromptBlocks + 1) * block_bytes_;
    options_.tiers = {.disk_directory = folder / "blocks",
                      .disk_bytes = int64_t{100} << 30,
                      .state_directory = folder / "state",
                      .timeout = std::chrono::minutes(1)};
    // An engine for each prompt, since one that ends writes all its blocks.
    for (Token prompt = 0; prompt < shape.prompts; ++prompt) {
      WithEngine([&](Engine& engine) { Ask(engine, prompt); });
    }
  }

  int64_t block_bytes() const { return block_bytes_; }

  int64_t prompt_bytes() const { return block_bytes_ * kPromptBlocks; }

  // The first prompt of a new engine, whose pool is empty, and then the others, each of which
  // evicts the one before.
  std::pair<double, double> RestoreRates(Seconds pause) {
    std::pair<double, double> rates;
    WithEngine([&](Engine& engine) {
      const auto restore = [&](Token first, Token end) {
        Seconds time{0};
        for (Token prompt = first; prompt < end; ++prompt) {
          const Instant start = Engine::Clock::now();
          OutcomeDecoder::Answer answer = Ask(engine, prompt);
          KVKEEP_CHECK(answer.outcome.restored_tokens["disk"] == kPromptTokens);
          time += answer.first_token_at - start;
        }
        return GigabytesPerSecond(prompt_bytes() * (end - first), time);
      };
      std::this_thread::sleep_for(pause);
      rates.first = restore(0, 1);
      rates.second = restore(1, shape_.prompts);
    });
    return rates;
  }

  // Of the tier's largest file, which has all the blocks, into buffers that are used again.
  double DirectReadRate(int threads, int64_t read_bytes, int32_t prompts) const {
    const fs::path path = std::ranges::max(
        std::vector<fs::path>(fs::directory_iterator(options_.tiers.disk_directory), {}), {},
        [](const fs::path& each) { return fs::file_size(each); });
    disk::File file;
    KVKEEP_CHECK(file.Open(AT_FDCWD, path, O_RDONLY));
    file.BypassPageCache();
    return RateOfTasks(threads, prompts * prompt_bytes() / read_bytes, read_bytes, read_bytes,
                       [&](int64_t i, std::span<std::byte> buffer) {
                         KVKEEP_CHECK(file.Read(i * read_bytes, buffer));
                       });
  }

  // On every core, with nothing read: one block again and again, each time into another's place in
  // memory of the pool's size.
  double CipherRate() const {
    const kernels::Buffer sealed(block_bytes_);
    const kernels::Buffer pool(kPromptBlocks * block_bytes_);
    std::ranges::fill(pool.bytes(), std::byte{0});
    const Digest key = RandomSecret();
    const Seal seal = Encrypt(key, key, pool.bytes().first(block_bytes_), sealed.bytes());
    const auto cores = static_cast<int>(std::thread::hardware_concurrency());
    return RateOfTasks(cores, kPromptBlocks, block_bytes_, 0, [&](int64_t i, std::span<std::byte>) {
      const std::span<std::byte> page = pool.bytes().subspan(i * block_bytes_, block_bytes_);
      KVKEEP_CHECK(Decrypt(key, key, seal, sealed.bytes(), page));
    });
  }

 private:
  void WithEngine(const std::function<void(Engine&)>& use) {
    const std::unique_ptr<Engine> engine = Engine::Create(executor_, options_).value();
    const std::jthread loop([&](const std::stop_token& stop) { engine->Run(stop); });
    use(*engine);
  }

  static OutcomeDecoder::Answer Ask(Engine& engine, Token prompt) {
    auto decoder = std::make_unique<OutcomeDecoder>();
    std::future<OutcomeDecoder::Answer> answer = decoder->answer();
    KVKEEP_CHECK(engine.Submit(
        {.prompt = std::vector<Token>(kPromptTokens + 1, prompt), .decoder = std::move(decoder)}));
    return answer.get();
  }

  const Shape shape_;
  IdleExecutor executor_;
  const int64_t block_bytes_;
  EngineOptions options_;
};

// Prints a row of the table, and returns the median.
double PrintRates(std::string_view name, std::vector<double> rates) {
  std::ranges::sort(rates);
  const double median = rates[rates.size() / 2];
  fmt::print("| {} | {:.2f} | {:.2f} | {:.2f} |\n", name, median, rates.front(), rates.back());
  return median;
}

void Measure(const Shape& shape, const fs::path& folder) {
  // Threads, and mebibytes in a read.
  constexpr std::array<std::pair<int, int>, 3> kReadSettings = {{{4, 1}, {4, 4}, {16, 4}}};
  Workload workload(shape, folder);
  std::map<std::pair<int, int>, std::vector<double>> reads;
  std::vector<double> cipher;
  std::vector<double> burst;
  std::vector<double> at_once;
  std::vector<double> into_new_pool;
  std::vector<double> into_full_pool;
  for (int round = 0; round < kRounds; ++round) {
    for (const auto& [threads, mebibytes] : kReadSettings) {
      reads[{threads, mebibytes}].push_back(
          workload.DirectReadRate(threads, mebibytes * kMebibyte, shape.prompts));
    }
    cipher.push_back(workload.CipherRate());
    std::this_thread::sleep_for(kPause);
    burst.push_back(workload.DirectReadRate(4, kMebibyte, 1));
    at_once.push_back(workload.RestoreRates(Seconds(0)).first);
    const auto [first, others] = workload.RestoreRates(kPause);
    into_new_pool.push_back(first);
    into_full_pool.push_back(others);
  }

  fmt::print("| {}, blocks of {} KiB | Median GB/s | Least | Most |\n|---|---|---|---|\n",
             shape.name, workload.block_bytes() >> 10);
  double best_reads = 0;
  for (const auto& [setting, rates] : reads) {
    const std::string name =
        fmt::format("Direct reads, {} threads of {} MiB", setting.first, setting.second);
    best_reads = std::max(best_reads, PrintRates(name, rates));
  }
  PrintRates("Direct reads of one prompt, after a pause", burst);
  const double limit = std::min(best_reads, PrintRates("The cipher, on every core", cipher));
  const double full = PrintRates("Restores into a full pool", into_full_pool);
  const double first = PrintRates("Restores into a new pool, after a pause", into_new_pool);
  const double early = PrintRates("Restores into a new pool, as the engine starts", at_once);
  fmt::print("\nThe restores have {:.0f}%, {:.0f}% and {:.0f}% of the lower limit.\n\n",
             100 * full / limit, 100 * first / limit, 100 * early / limit);
}

}  // namespace
}  // namespace kvkeep

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("one folder is needed");
  const auto folder = std::filesystem::path(argv[1]) / fmt::format("kvkeep-benchmark-{}", getpid());
  for (const kvkeep::Shape& shape : kvkeep::kShapes) {
    KVKEEP_CHECK(std::filesystem::create_directory(folder));
    kvkeep::Measure(shape, folder);
    std::filesystem::remove_all(folder);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\nusage: restore_benchmark FOLDER\n", error.what());
  return 2;
}
