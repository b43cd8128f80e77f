#include "cli/serve_flags.h"

#include <fmt/format.h>

#include <array>
#include <bit>

#include "cli/resources.h"
#include "lib/base/units.h"
#include "server/quality/assess.h"

namespace kvkeep {
namespace {

constexpr std::array<std::string_view, 2> kEvictionPolicyNames = {"default", "lru"};

std::vector<Argument> OperatingArguments(ServeFlags& flags) {
  return {
      {"--response-cache", ByteSizeValue{&flags.response_cache_bytes},
       "Memory for whole replies to deterministic requests (default: off)"},
      {"--response-cache-ttl", DurationValue{&flags.response_cache_ttl}, "How long they are kept"},
      {"--stored-responses", ByteSizeValue{&flags.stored_responses_bytes},
       "Memory for what /v1/responses stores, in equal parts for the tenants (default: 256MiB)"},
      {"--warm", &flags.warm_file,
       "A file of request bodies whose prompts are computed, in the background, at the start"},
      {"--request-log", &flags.request_log,
       "A file that gets a line of JSON, with no text, for each request"},
      {"--kv-events-config", &flags.kv_events_config,
       "vLLM's JSON for publishing what is cached, with its tokens, to a router (default: off)"},
      {"--max-step-time", DurationValue{&flags.max_step_time},
       "/health fails while one step has taken longer than this"},
  };
}

std::vector<Argument> BoundArguments(ContextBound& bound) {
  return {
      {"--kv-window", IntegerValue{&bound.window_tokens, 0, kMaxBoundTokens},
       "Lossy: a request keeps only its sinks and this many of its latest tokens; 0 is off, or a "
       "quarter of --kv-budget"},
      {"--kv-sinks", IntegerValue{&bound.sink_tokens, 0, kMaxBoundTokens},
       "The first tokens of a request, which a window or a budget always keeps"},
      {"--kv-budget", IntegerValue{&bound.budget_tokens, 0, kMaxBoundTokens},
       "Lossy: a request keeps this many tokens, which are its sinks, its window, and the most "
       "distinctive blocks between; 0 is off"},
  };
}

std::vector<Argument> ModelArguments(ServeFlags& flags) {
  return {
      {"MODEL", &flags.model, kModelHelp},
      {"--served-model-name", &flags.served_model_name,
       "The model's name in the API (default: MODEL)"},
      {"--kv-cache-memory", ByteSizeValue{&flags.kv_cache_bytes},
       "Memory for the KV cache, such as 512MiB or 2GB (default: half of what the weights "
       "leave, up to 4GiB)"},
      {"--kv-cache-dtype", &flags.kv.dtype,
       fmt::format("How KV is stored: fit, {}. auto is f16, and the rest are lossy; fit is the "
                   "smallest, layer by layer, within --kv-max-kl",
                   kKvFormatSyntax)},
      MaxKlArgument(flags.kv.max_kl,
                    fmt::format("The most KL divergence from f16 that KV may cause (default: {} "
                                "for fit; other settings are refused above {})",
                                quality::kDefaultFitKl, quality::kRefusalKl)),
      {"--max-model-len", IntegerValue{&flags.max_model_len, 2, INT32_MAX},
       "The most tokens in a prompt and its reply (default: the model's context)"},
      {"--max-num-seqs", IntegerValue{&flags.engine.max_num_seqs, 1, 256},
       "The most requests that run at once"},
      {"--max-num-batched-tokens", IntegerValue{&flags.engine.max_num_batched_tokens, 1, 16384},
       "The most tokens in one step; longer prompts are computed in chunks"},
      {"--spec-tokens", IntegerValue{&flags.engine.num_speculative_tokens, 0, 64},
       "The most tokens that a step drafts for a reply from its own text, which changes no "
       "answer; 0 is off"},
      {"--block-size", IntegerValue{&flags.block_tokens, 16, 256},
       "Tokens in a KV block: 16, 32, 64, 128 or 256"},
      {"--enable-prefix-caching", &flags.engine.enable_prefix_caching,
       "Reuse the KV of prefixes that were computed before (default: on)"},
      {"--eviction-policy", ChoiceValue{&flags.eviction_policy, kEvictionPolicyNames},
       "What the KV cache gives up first; the default learns that from the traffic"},
      {"--max-retained-share", NumberValue{&flags.engine.max_retained_share, 0, 1},
       "The most of the KV cache that requests may ask to have retained"},
      {"--threads", IntegerValue{&flags.threads, 1, 512},
       "Compute threads (default: the physical cores that this process may use)"},
      {"--instruction-set", ChoiceValue{&flags.instruction_set, flags.instruction_sets},
       "For the kernels; unlike CPUs that use the same one can share a cache"},
  };
}

}  // namespace

std::vector<Argument> ServeArguments(ServeFlags& flags) {
  return Concatenate({ModelArguments(flags), BoundArguments(flags.engine.context_bound),
                      ChatArguments(flags.chat), ListenArguments(flags.listen),
                      TierArguments(flags.tiers), flags.admission.Arguments(),
                      OperatingArguments(flags)});
}

int64_t OtherCacheBytes(const ServeFlags& flags) {
  return flags.tiers.ram_bytes.value_or(0) + flags.response_cache_bytes.value_or(0);
}

Status CheckMemory(const ServeFlags& flags, int64_t weight_bytes) {
  const int64_t bytes = weight_bytes + flags.kv_cache_bytes.value_or(0) + OtherCacheBytes(flags);
  // Weights that do not fit by themselves are the loader's to report.
  if (bytes == weight_bytes || bytes <= UsableMemoryBytes()) return {};
  return UsageError(
      fmt::format("the weights, --kv-cache-memory, --ram-cache and --response-cache take {}, "
                  "which is more than the {} of memory that this process may use",
                  FormatByteSize(bytes), FormatByteSize(UsableMemoryBytes())));
}

Status CheckFlags(const ServeFlags& flags) {
  if (!std::has_single_bit(static_cast<uint32_t>(flags.block_tokens))) {
    return UsageError("--block-size must be 16, 32, 64, 128 or 256");
  }
  if (Status checked = CheckKvChoice(flags.kv); !checked) return checked;
  if (const Status valid = CheckContextBound(flags.engine.context_bound); !valid) {
    return UsageError("--kv-budget cannot be met: " + valid.error().message);
  }
  const int64_t usable_bytes = UsableMemoryBytes();
  if (flags.kv_cache_bytes &&
      (*flags.kv_cache_bytes < kBlockAlignmentBytes || *flags.kv_cache_bytes > usable_bytes)) {
    return UsageError(
        fmt::format("--kv-cache-memory is {}, but must be from {} to the {} of memory that "
                    "this process may use",
                    FormatByteSize(*flags.kv_cache_bytes), FormatByteSize(kBlockAlignmentBytes),
                    FormatByteSize(usable_bytes)));
  }
  return CheckMemory(flags, 0);
}

}  // namespace kvkeep
