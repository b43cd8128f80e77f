// Turns the text of /metrics into the figures that the page shows.

const SERIES = /^([\w:]+)\{(.*)\} (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/gs;

const unescapeLabel = (text) => text.replace(/\\(.)/gs, (_, c) => (c === "n" ? "\n" : c));
const toNumber = (text) => Number(text.replace("Inf", "Infinity"));

// Gives a function from a metric's name, and labels to match, to its series: {labels, value}.
function parse(text) {
  const byName = new Map();
  for (const line of text.split("\n")) {
    const [, name, pairs, value] = SERIES.exec(line) ?? [];
    if (!name) continue;
    const labels = {};
    for (const [, key, quoted] of pairs.matchAll(LABEL)) labels[key] = unescapeLabel(quoted);
    if (!byName.has(name)) byName.set(name, []);
    byName.get(name).push({ labels, value: toNumber(value) });
  }
  return (name, wanted = {}) =>
    (byName.get(name) ?? []).filter(({ labels }) =>
      Object.entries(wanted).every(([key, value]) => labels[key] === value),
    );
}

// `totals` are counters. `ttft` has cumulative buckets for each class, the last being infinite.
export function readScrape(text) {
  const select = parse(text);
  const sum = (name, labels) => select(name, labels).reduce((total, s) => total + s.value, 0);
  const buckets = (labels) =>
    select("kvkeep_time_to_first_token_seconds_bucket", labels).map((series) => ({
      bound: toNumber(series.labels.le),
      count: series.value,
    }));

  const states = select("kvkeep_kv_cache_bytes");
  if (states.length === 0) throw new Error("the answer is not kvkeep's metrics");
  return {
    model: states[0].labels.model_name,
    ...Object.fromEntries(states.map(({ labels, value }) => [labels.state, value])),
    capacity: sum("kvkeep_kv_cache_bytes"),
    watermark: sum("kvkeep_admission_watermark"),
    paused: sum("kvkeep_background_paused") > 0,
    running: sum("vllm:num_requests_running"),
    waiting: {
      interactive: sum("kvkeep_requests_waiting", { class: "interactive" }),
      background: sum("kvkeep_requests_waiting", { class: "background" }),
    },
    totals: {
      queries: sum("vllm:prefix_cache_queries_total"),
      hits: sum("vllm:prefix_cache_hits_total"),
      generated: sum("vllm:generation_tokens_total"),
      finished: sum("vllm:request_success_total"),
      preempted: sum("vllm:num_preemptions_total"),
      refused: sum("kvkeep_refusals_total"),
    },
    ttft: {
      interactive: buckets({ class: "interactive" }),
      background: buckets({ class: "background" }),
    },
    tiers: select("kvkeep_tier_bytes").map(({ labels: { tier }, value }) => ({
      name: tier,
      stored: value,
      capacity: sum("kvkeep_tier_capacity_bytes", { tier }),
      hits: sum("kvkeep_tier_hits_total", { tier }),
      evictions: sum("kvkeep_tier_evictions_total", { tier }),
      errors: sum("kvkeep_tier_errors_total", { tier }),
    })),
  };
}
