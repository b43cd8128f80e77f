// An engine with a loop of its own, and a made-up model, on kvkeep's cache. Run it twice with one
// folder: the second run reads its prompt from disk, and prints the same tokens.
#include <kvkeep/paged_cache.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <numeric>
#include <type_traits>
#include <vector>

namespace {

constexpr int kLayers = 2, kHeads = 4, kKvHeads = 2, kDim = 32;

template <typename T>
T OrExit(kvkeep::Result<T> result) {
  if (!result) {
    std::cerr << result.error().message << '\n';
    std::exit(1);
  }
  if constexpr (!std::is_void_v<T>) return std::move(*result);
}

// Stands in for a matrix product: [row][kHeads * kDim] to [row][heads * kDim].
std::vector<float> Project(const std::vector<float>& hidden, int heads, float seed) {
  std::vector<float> result;
  for (size_t row = 0; row < hidden.size(); row += kHeads * kDim) {
    for (int i = 0; i < heads * kDim; ++i) result.push_back(std::sin(hidden[row + i] * seed + i));
  }
  return result;
}

// One forward pass over what the sequences have not computed. Returns each one's next token.
std::vector<kvkeep::Token> Forward(kvkeep::PagedCache& cache,
                                   const std::vector<kvkeep::StepPart>& parts) {
  kvkeep::PagedStep step = OrExit(cache.BeginStep(parts));
  std::vector<float> hidden;
  std::vector<int> last_rows;
  for (const kvkeep::StepSequence& sequence : step.sequences()) {
    int position = sequence.first_position;
    for (const kvkeep::Token token : sequence.tokens) {
      for (int i = 0; i < kHeads * kDim; ++i) hidden.push_back(std::cos(token * i + position));
      ++position;
    }
    last_rows.push_back(static_cast<int>(hidden.size()) / (kHeads * kDim) - 1);
  }

  const auto view = [&](const std::vector<float>& data, int heads) {
    return kvkeep::InputTensor{
        .data = data.data(), .rows = step.rows(), .heads = heads, .dim = kDim};
  };
  for (int layer = 0; layer < kLayers; ++layer) {
    const auto queries = Project(hidden, kHeads, 3), keys = Project(hidden, kKvHeads, 3),
               values = Project(hidden, kKvHeads, 7);
    OrExit(step.Append(layer, view(keys, kKvHeads), view(values, kKvHeads)));
    std::vector<float> out(hidden.size());
    OrExit(step.Attend(layer, view(queries, kHeads),
                       {.data = out.data(), .rows = step.rows(), .heads = kHeads, .dim = kDim}));
    for (size_t i = 0; i < out.size(); ++i) hidden[i] += out[i];
  }
  OrExit(step.Commit());

  std::vector<kvkeep::Token> next;
  for (const int row : last_rows) {
    const float* logits = &hidden[row * kHeads * kDim];
    next.push_back(std::max_element(logits, logits + kHeads * kDim) - logits);
  }
  return next;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return std::cerr << "Usage: example_engine FOLDER\n", 2;
  const std::filesystem::path folder = argv[1];
  const kvkeep::LayerShape layer{.kv_heads = kKvHeads, .key_dim = kDim, .value_dim = kDim};
  const auto cache =
      OrExit(kvkeep::PagedCache::Create(OrExit(kvkeep::Layout::Create(std::vector(kLayers, layer))),
                                        {.model_identity = "example, version 1",
                                         .kv_cache_bytes = 16 << 20,
                                         .tiers = {.disk_directory = folder / "blocks",
                                                   .disk_bytes = 64 << 20,
                                                   .state_directory = folder / "state"}}));

  std::vector<kvkeep::Token> prompt(200);
  std::iota(prompt.begin(), prompt.end(), 0);
  const kvkeep::Allocation first = OrExit(cache->Allocate(prompt));
  std::cout << "cached " << first.cached_tokens << " of " << prompt.size() << " tokens\n";
  const kvkeep::Token chosen = Forward(*cache, {{first.id}}).front();

  // Two replies share the prompt's blocks, and decode in one batch.
  const std::vector<kvkeep::StepPart> replies = {{first.id}, {OrExit(cache->Fork(first.id))}};
  std::vector<kvkeep::Token> next = {chosen, chosen + 1};
  for (int i = 0; i < 8; ++i) {
    for (size_t r = 0; r < replies.size(); ++r) OrExit(cache->Extend(replies[r].id, {&next[r], 1}));
    next = Forward(*cache, replies);
    std::cout << next[0] << ' ' << next[1] << '\n';
  }
  for (const kvkeep::StepPart& reply : replies) OrExit(cache->Free(reply.id));
}  // The cache's destructor writes out what the disk still lacks.
