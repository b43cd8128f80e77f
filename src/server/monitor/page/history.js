// The last few minutes of scrapes, each with what happened in the window before it. Times are in
// seconds.

export const HISTORY_SECONDS = 300;
export const WINDOW_SECONDS = 60;

const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value, key)]));

// Interpolates inside a bucket, as Prometheus does. Past the last finite bound, all that is known
// is that bound, and `beyond` is set.
function quantile(buckets, share) {
  const rank = share * buckets.at(-1).count;
  const index = buckets.findIndex(({ count }) => count >= rank);
  const [below, within] = [buckets[index - 1] ?? { bound: 0, count: 0 }, buckets[index]];
  if (within.bound === Infinity) return { seconds: below.bound, beyond: true };
  const part = (rank - below.count) / (within.count - below.count);
  return { seconds: below.bound + part * (within.bound - below.bound), beyond: false };
}

// {count, p50, p95, p99} of the requests between two readings of a histogram.
function percentiles(earlier, later) {
  const buckets = later.map(({ bound, count }, i) => ({ bound, count: count - earlier[i].count }));
  const count = buckets.at(-1)?.count ?? 0;
  if (count === 0) return { count };
  const shares = { p50: 0.5, p95: 0.95, p99: 0.99 };
  return { count, ...mapValues(shares, (share) => quantile(buckets, share)) };
}

function difference(earlier, later) {
  return {
    seconds: later.time - earlier.time,
    ...mapValues(later.totals, (total, name) => total - earlier.totals[name]),
    ttft: mapValues(later.ttft, (buckets, name) => percentiles(earlier.ttft[name], buckets)),
  };
}

function hasRestarted(earlier, later) {
  return (
    later.model !== earlier.model ||
    Object.keys(later.totals).some((name) => later.totals[name] < earlier.totals[name])
  );
}

export class History {
  samples = []; // Oldest first: a scrape, with its `time` and `recent`.
  resetTime = -Infinity; // Of the first scrape since the counters were last reset.

  add(scrape, time) {
    const last = this.samples.at(-1);
    if (last && hasRestarted(last, scrape)) this.resetTime = time;
    const sample = { ...scrape, time };
    this.samples = [...this.samples.filter((old) => old.time >= time - HISTORY_SECONDS), sample];
    // A window never reaches back over a reset.
    const start = Math.max(time - WINDOW_SECONDS, this.resetTime);
    sample.recent = difference(this.samples.find((old) => old.time >= start), sample);
  }
}
