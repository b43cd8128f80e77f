// The panels that are lists: why there were misses, what failed, and the tiers.

import { bar, byId, element, setTexts } from "./dom.js";
import { bytes, number, percent, plural, windowName } from "./format.js";

const MISS_REASONS = {
  never_seen: "New, or from before the start or an erasure",
  diverged: "Began like an earlier prompt, and then differed",
  evicted: "Lost for lack of room",
  expired: "Older than the TTL",
  partial_block: "Only whole blocks are kept",
  no_checkpoint: "Computed before, with no checkpoint of the state there",
  checkpoint_evicted: "The checkpoint of the state was lost",
  not_scored: "Cached without its log-probabilities",
  caching_off: "Prefix caching is off",
  absent: "Never written, or evicted, expired or erased",
  damaged: "Failed verification, and was dropped",
  unavailable: "A tier had failed, or was too busy",
};

const total = (counts) => Object.values(counts).reduce((sum, count) => sum + count, 0);

// A row for each reason that has ever counted, the commonest first. `name` gives the nodes of its
// first cell, and `format` a count's text from that and its column's total.
function reasonTable(sinceStart, lately, recent, { name, format, kind }) {
  const reasons = Object.keys(sinceStart).filter((reason) => sinceStart[reason] > 0);
  reasons.sort((a, b) => sinceStart[b] - sinceStart[a]);
  if (reasons.length === 0) return [];
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", ...cell)));
  const cell = (counts, reason) => [
    format(counts[reason], total(counts)),
    bar({ [kind]: counts[reason] / total(counts) || 0 }),
  ];
  return [
    row("th", [["Reason"], [windowName(recent)], ["since the start"]]),
    ...reasons.map((r) => row("td", [name(r), cell(lately, r), cell(sinceStart, r)])),
  ];
}

// `describe` words the count of all misses.
const missesPanel =
  (describe) =>
  ({ missed, recent }) => {
    const rows = reasonTable(missed, recent.missed, recent, {
      name: (reason) => [reason.replaceAll("_", " "), element("p", "", MISS_REASONS[reason] ?? "")],
      format: (count, all) => percent(count / all) || "\u2013",
      kind: "missed",
    });
    byId("misses").replaceChildren(...rows);
    setTexts({ "misses-note": describe(total(missed)) });
  };

const missedSinceStart = (unit) => (count) => `${plural(count, unit)} missed since the start.`;

export const showServerMisses = missesPanel(missedSinceStart("prompt token"));
export const showStoreMisses = missesPanel(missedSinceStart("key"));
export const showGateMisses = missesPanel((count) =>
  count > 0
    ? missedSinceStart("prompt token")(count)
    : "None counted. Only replies that give their cached tokens count: vLLM needs " +
      "--enable-prompt-tokens-details, and a stream needs stream_options.include_usage.",
);

export function showFailures({ failed, faults, recent }) {
  const rows = reasonTable(failed, recent.failed, recent, {
    name: (reason) => [reason],
    format: number,
    kind: "fault",
  });
  byId("failures").replaceChildren(...rows);
  setTexts({
    faults: faults.join(" "),
    "failures-note": rows.length > 0 ? "" : "None counted since the start.",
  });
}

// `parts` maps CSS classes to bytes.
function tierRow(name, capacity, parts, ...notes) {
  const isKnown = capacity > 0;
  const shares = Object.entries(parts).map(([kind, part]) => [kind, part / capacity]);
  const fill = bar(Object.fromEntries(isKnown ? shares : []));
  const size = isKnown ? `${bytes(total(parts))} of ${bytes(capacity)}` : "size not known here";
  const note = element("p", "", ...notes);
  return element("div", "tier", element("b", "", name), fill, element("span", "", size), note);
}

export function showTiers({ program, held, cached, capacity, checkpoints, tiers }) {
  const rows = tiers.map((tier) =>
    tierRow(
      tier.name,
      tier.capacity,
      { cached: tier.stored },
      `${plural(tier.hits, "block")} brought back, ${number(tier.evictions)} evicted, `,
      element("span", tier.errors > 0 ? "fault" : "", plural(tier.errors, "error")),
    ),
  );
  if (program === "serve") {
    const note = tiers.length > 0 ? "Held, and cached" : "No tier is set below it";
    const state = checkpoints > 0 ? `. Checkpoints take ${bytes(checkpoints)}` : "";
    rows.unshift(tierRow("pool", capacity, { held, cached }, note + state));
  }
  byId("tiers").replaceChildren(...rows);
}
