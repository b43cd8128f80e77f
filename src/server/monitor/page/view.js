// Fills in the page. Whatever comes from the server is set as text, never as markup.

import { drawChart } from "./chart.js";
import { WINDOW_SECONDS } from "./history.js";

// Numbers as short text. A figure that does not exist, such as 0 / 0, is the empty string.
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

const ifFinite = (format) => (value) => (Number.isFinite(value) ? format(value) : "");

const number = ifFinite((value) => (value < 100 ? threeDigits : whole).format(value));
const percent = ifFinite((share) => `${whole.format(100 * share)}%`);
const duration = ifFinite((seconds) =>
  seconds > 0 && seconds < 1 ? `${number(1000 * seconds)} ms` : `${number(seconds)} s`,
);

function bytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = units.findLastIndex((_, i) => i === 0 || count >= 1024 ** i);
  return `${number(count / 1024 ** power)} ${units[power]}`;
}

const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const clock = (time) => new Date(1000 * time).toLocaleTimeString();

const byId = (id) => document.getElementById(id);

// Leaves equal text alone, so that a selection lasts and a screen reader does not repeat itself.
function setTexts(texts) {
  for (const [id, text] of Object.entries(texts)) {
    if (byId(id).textContent !== text) byId(id).textContent = text;
  }
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

const windowName = ({ seconds }) => `last ${Math.round(seconds)} s`;
const estimate = (q) => (q ? `${q.beyond ? "> " : ""}${duration(q.seconds)}` : "");

function showMemory({ held, cached, free, capacity, watermark, paused }, timeline) {
  const status = paused ? "reached, so background requests are paused" : "not reached";
  setTexts({
    capacity: `${percent(held / capacity)} of ${bytes(capacity)} held`,
    held: bytes(held),
    cached: bytes(cached),
    free: bytes(free),
    watermark: `Watermark at ${percent(watermark)} held: ${status}.`,
  });
  const series = {
    "area cached": (s) => (s.held + s.cached) / s.capacity,
    "area held": (s) => s.held / s.capacity,
  };
  const chart = { series, format: percent, leastTop: 1, limit: watermark };
  drawChart(byId("memory-chart"), timeline, chart);
}

function showTtft({ interactive, background }, timeline) {
  const names = ["p50", "p95", "p99"];
  for (const name of names) setTexts({ [name]: estimate(interactive[name]) });
  let note = "No interactive request had its first token in this time.";
  if (interactive.count > 0) note = `From ${plural(interactive.count, "request")}.`;
  if (background.count > 0) {
    const figures = names.map((name) => `${name} ${estimate(background[name])}`).join(", ");
    note += ` Background: ${figures}, from ${number(background.count)}.`;
  }
  setTexts({ "ttft-note": note });
  const series = {
    "line p99": (s) => s.recent.ttft.interactive.p99?.seconds,
    "line p95": (s) => s.recent.ttft.interactive.p95?.seconds,
    "line p50": (s) => s.recent.ttft.interactive.p50?.seconds,
  };
  drawChart(byId("ttft-chart"), timeline, { series, format: duration, leastTop: 0.01 });
}

function showRequests({ running, waiting, recent }, timeline) {
  const outcomes = ["finished", "preempted", "refused"].map((o) => `${number(recent[o])} ${o}`);
  setTexts({
    running: number(running),
    interactive: number(waiting.interactive),
    background: number(waiting.background),
    "requests-note": `In the ${windowName(recent)}: ${outcomes.join(", ")}.`,
  });
  const series = {
    "line background": (s) => s.waiting.background,
    "line interactive": (s) => s.waiting.interactive,
    "line running": (s) => s.running,
  };
  drawChart(byId("requests-chart"), timeline, { series, format: number, leastTop: 4 });
}

function showHits({ totals, recent }, timeline) {
  const share = totals.queries > 0 ? `${percent(totals.hits / totals.queries)} of ` : "";
  setTexts({
    "hit-rate": percent(recent.hits / recent.queries),
    "prompt-rate": number(recent.queries / recent.seconds),
    "output-rate": number(recent.generated / recent.seconds),
    "hits-note": `Since the server started: ${share}${plural(totals.queries, "prompt token")}.`,
  });
  const series = { "line hits": (s) => s.recent.hits / s.recent.queries };
  drawChart(byId("hits-chart"), timeline, { series, format: percent, leastTop: 1 });
}

// `parts` maps CSS classes to bytes.
function tierRow(name, capacity, parts, ...notes) {
  const stored = Object.values(parts).reduce((total, part) => total + part);
  const bar = element("div", "bar");
  let size = "size not known here";
  if (capacity > 0) {
    size = `${bytes(stored)} of ${bytes(capacity)}`;
    for (const [kind, part] of Object.entries(parts)) {
      bar.appendChild(element("div", kind)).style.width = `${(100 * part) / capacity}%`;
    }
  }
  const cells = [element("b", "", name), bar, element("span", "", size), element("p", "", ...notes)];
  return element("div", "tier", ...cells);
}

function showTiers({ held, cached, capacity, tiers }) {
  const rows = tiers.map((tier) =>
    tierRow(
      tier.name,
      tier.capacity,
      { cached: tier.stored },
      `${plural(tier.hits, "block")} brought back, ${number(tier.evictions)} evicted, `,
      element("span", tier.errors > 0 ? "fault" : "", plural(tier.errors, "error")),
    ),
  );
  const note = tiers.length > 0 ? "Held, and cached" : "No RAM, disk or remote tier is set";
  byId("tiers").replaceChildren(tierRow("pool", capacity, { held, cached }, note), ...rows);
}

// [the body's state, its label, a notice]
function describe({ samples, resetTime }, failure, now) {
  const last = samples.at(-1);
  if (failure) {
    const age = last ? ` The figures are from ${clock(last.time)}.` : "";
    return ["unreachable", "Server unreachable", `Cannot read metrics: ${failure}.${age} Retrying.`];
  }
  if (!last) return ["connecting", "Connecting", ""];
  const reset = `The server restarted: its counters were seen to reset at ${clock(resetTime)}.`;
  const notice = now - resetTime < WINDOW_SECONDS ? reset : "";
  const activity = [last.running, ...Object.values(last.waiting), ...Object.values(last.totals)];
  return activity.some(Boolean) ? ["live", "Live", notice] : ["unused", "No requests yet", notice];
}

// `failure` says why the latest scrape failed, and is empty if it did not.
export function show(history, failure, now) {
  const [name, state, notice] = describe(history, failure, now);
  document.body.dataset.state = name;
  setTexts({ state, notice });

  const last = history.samples.at(-1);
  document.querySelector("main").hidden = !last;
  if (!last) return;
  document.title = `kvkeep: ${last.model}`;
  setTexts({ model: last.model });
  for (const label of document.querySelectorAll(".window")) {
    label.textContent = windowName(last.recent);
  }
  const timeline = { samples: history.samples, now };
  showMemory(last, timeline);
  showTtft(last.recent.ttft, timeline);
  showRequests(last, timeline);
  showHits(last, timeline);
  showTiers(last);
}
