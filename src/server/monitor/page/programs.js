// Turns the metrics of a server, a gate or a store into the figures that the page shows. Only this
// file knows their names.
//
// A reading has gauges, and these, from which History works out what happened lately:
//   totals, missed, failed     counters, by name or by reason
//   ttft, queue, gaps, calls   histograms, by class or by kind of call

import { Scrape } from "./scrape.js";

const words = (name) => name.replaceAll("_", " ");

const renameKeys = (counts, rename) =>
  Object.fromEntries(Object.entries(counts).map(([key, count]) => [rename(key), count]));

const refusals = (counts) => renameKeys(counts, (reason) => `refused with 429: ${words(reason)}`);

const readLatencies = (scrape) => ({
  queue: scrape.bucketsBy("class", "kvkeep_queue_time_seconds_bucket"),
  ttft: scrape.bucketsBy("class", "kvkeep_time_to_first_token_seconds_bucket"),
  gaps: scrape.bucketsBy("class", "kvkeep_inter_token_latency_seconds_bucket"),
});

const readAdmission = (scrape) => ({
  watermark: scrape.sum("kvkeep_admission_watermark"),
  paused: scrape.sum("kvkeep_background_paused") > 0,
});

const readTiers = (scrape) =>
  scrape.select("kvkeep_tier_bytes").map(({ labels: { tier }, value }) => ({
    name: tier,
    stored: value,
    capacity: scrape.sum("kvkeep_tier_capacity_bytes", { tier }),
    hits: scrape.sum("kvkeep_tier_hits_total", { tier }),
    evictions: scrape.sum("kvkeep_tier_evictions_total", { tier }),
    errors: scrape.sum("kvkeep_tier_errors_total", { tier }),
  }));

const readTierFailures = (scrape) => ({
  ...renameKeys(
    scrape.sumBy("tier", "kvkeep_tier_errors_total"),
    (tier) => `${tier} tier: failed, late or damaged`,
  ),
  ...renameKeys(
    scrape.sumBy("tier", "kvkeep_tier_unwritten_total"),
    (tier) => `${tier} tier: blocks not written`,
  ),
});

const readPendingErasures = (scrape) =>
  scrape
    .select("kvkeep_tier_pending_erasures")
    .filter(({ value }) => value > 0)
    .map(({ labels }) => `The ${labels.tier} tier has not finished an erasure.`);

function readServer(scrape) {
  const endings = scrape.sumBy("finished_reason", "vllm:request_success_total");
  return {
    program: "serve",
    model: scrape.select("kvkeep_kv_cache_bytes")[0].labels.model_name,
    ...scrape.sumBy("state", "kvkeep_kv_cache_bytes"),
    capacity: scrape.sum("kvkeep_kv_cache_bytes"),
    checkpoints: scrape.sum("kvkeep_kv_cache_checkpoint_bytes"),
    ...readAdmission(scrape),
    running: scrape.sum("vllm:num_requests_running"),
    waiting: scrape.sumBy("class", "kvkeep_requests_waiting"),
    totals: {
      queries: scrape.sum("vllm:prefix_cache_queries_total"),
      hits: scrape.sum("vllm:prefix_cache_hits_total"),
      generated: scrape.sum("vllm:generation_tokens_total"),
      finished: scrape.sum("vllm:request_success_total"),
      preempted: scrape.sum("vllm:num_preemptions_total"),
      refused: scrape.sum("kvkeep_refusals_total"),
    },
    missed: scrape.sumBy("reason", "kvkeep_missed_tokens_total"),
    failed: {
      "ended in an error": endings.error,
      "abandoned by the client": endings.abort,
      ...refusals(scrape.sumBy("reason", "kvkeep_refusals_total")),
      ...readTierFailures(scrape),
    },
    faults: readPendingErasures(scrape),
    ...readLatencies(scrape),
    tiers: readTiers(scrape),
  };
}

function readGate(scrape) {
  const isDown = (name) => scrape.has(name) && scrape.sum(name) === 0;
  const isBlind = isDown("kvkeep_gate_gauge_readable");
  const endings = scrape.sumBy("outcome", "kvkeep_gate_requests_total");
  return {
    program: "gate",
    model: "gate",
    usage: isBlind ? NaN : scrape.sum("kvkeep_gate_kv_cache_usage_ratio"),
    reserved: isBlind ? NaN : scrape.sum("kvkeep_gate_kv_cache_reserved_ratio"),
    ...readAdmission(scrape),
    running: scrape.sum("kvkeep_gate_requests_running"),
    runningByClass: scrape.sumBy("class", "kvkeep_gate_requests_running"),
    waiting: scrape.sumBy("class", "kvkeep_gate_requests_waiting"),
    totals: {
      queries: scrape.sum("kvkeep_gate_prompt_tokens_total"),
      hits: scrape.sum("kvkeep_gate_cached_tokens_total"),
      externalHits: scrape.sum("kvkeep_gate_cached_tokens_total", { source: "external" }),
      interactive: scrape.sum("kvkeep_gate_requests_total", { class: "interactive" }),
      background: scrape.sum("kvkeep_gate_requests_total", { class: "background" }),
      refused: scrape.sum("kvkeep_gate_refusals_total"),
    },
    missed: scrape.sumBy("reason", "kvkeep_gate_misses_total"),
    failed: {
      ...renameKeys(
        scrape.sumBy("reason", "kvkeep_gate_upstream_errors_total"),
        (reason) => `engine: ${words(reason)}`,
      ),
      "rejected by the engine": endings.rejected,
      "abandoned by the client": endings.cancelled,
      ...refusals(scrape.sumBy("reason", "kvkeep_gate_refusals_total")),
    },
    faults: [
      isBlind && "The engine's KV usage cannot be read.",
      isDown("kvkeep_gate_store_reachable") && "The store cannot be reached.",
    ].filter(Boolean),
    ...readLatencies(scrape),
  };
}

function readStore(scrape) {
  const keys = (wanted) => scrape.sum("kvkeep_store_keys_total", wanted);
  const missed = (outcome) => keys({ call: "lookup", outcome }) + keys({ call: "read", outcome });
  return {
    program: "store",
    model: "store",
    clients: scrape.sum("kvkeep_store_clients"),
    pendingWrites: scrape.sum("kvkeep_tier_pending_blocks"),
    totals: {
      queries: keys({ call: "lookup" }),
      hits: keys({ call: "lookup", outcome: "ok" }),
      read: keys({ call: "read", outcome: "ok" }),
      written: keys({ call: "write", outcome: "ok" }),
      readBytes: scrape.sum("kvkeep_store_read_bytes_total"),
      writtenBytes: scrape.sum("kvkeep_store_written_bytes_total"),
    },
    missed: Object.fromEntries(["absent", "damaged", "unavailable"].map((o) => [o, missed(o)])),
    failed: {
      ...renameKeys(
        scrape.sumBy("call", "kvkeep_store_failed_calls_total"),
        (call) => `${call} calls failed or broken off`,
      ),
      "calls with a forged or outdated token": scrape.sum("kvkeep_store_refused_tokens_total"),
      "values refused: too large, or erased": keys({ call: "write", outcome: "refused" }),
      "values not taken: no room in time": keys({ call: "write", outcome: "unavailable" }),
      ...readTierFailures(scrape),
    },
    faults: readPendingErasures(scrape),
    calls: scrape.bucketsBy("call", "kvkeep_store_call_seconds_bucket"),
    tiers: readTiers(scrape),
  };
}

export function readMetrics(text) {
  const scrape = new Scrape(text);
  if (scrape.has("kvkeep_kv_cache_bytes")) return readServer(scrape);
  if (scrape.has("kvkeep_gate_gauge_readable")) return readGate(scrape);
  if (scrape.has("kvkeep_store_clients")) return readStore(scrape);
  throw new Error("the answer is not kvkeep's metrics");
}
