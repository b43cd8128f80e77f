#!/bin/bash
# Runs fuzzers one after another, and fails if any finds a crash, a broken property, a leak, a hang
# or too much memory. Their corpora, logs and findings are kept in BUILD_DIR/fuzz. To repeat a
# finding, give its file to BUILD_DIR/tests/fuzz/NAME_fuzzer.
set -euo pipefail

if (($# < 2)) || [[ ! $2 =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 BUILD_DIR SECONDS [NAME...]" >&2
  exit 2
fi
root=$(realpath "$(dirname "$0")/../..")
build=$(realpath "$1")
seconds=$2
shift 2

# Each fuzzer's dictionary is the string literals of the code that it tests, so none goes stale.
declare -A sources=(
  [config]="lib/plan server/http/tenants.cc"
  [disk]="lib/layout"
  [reply]="server/chat/tool_formats server/chat/reasoning_format.cc server/text/json_repair.cc"
  [schema]="server/grammar"
  [text]="lib/base lib/layout tools/client tools/gate/upstream_load.cc server/http/origin_policy.cc"
  [trace]="tools/replay/trace_line.cc tools/bench/run_file.cc tools/bench/settings.h"
  [valkey]="lib/store/remote"
)
(($# > 0)) || set -- $(printf '%s\n' "${!sources[@]}" | sort)

# In memory, since the stores sync every file that they write.
TMPDIR=$(mktemp -d -p /dev/shm)
trap 'rm -rf "$TMPDIR"' EXIT
export TMPDIR UBSAN_OPTIONS=print_stacktrace=1
export ASAN_OPTIONS=allow_addr2line=1:quarantine_size_mb=64:malloc_context_size=12

failed=0
for name; do
  work=$build/fuzz/$name
  paths=${sources[$name]?is not a fuzzer}
  mkdir -p "$work/corpus"
  (cd "$root/src" && grep -rhoE '"[[:alnum:]_.:$<>|/-]{2,48}"' $paths) |
    grep -v '\.h"' | sort -u >"$work/dictionary"
  # A seed is a line, with the escapes of printf's %b.
  count=0
  while IFS= read -r seed; do
    printf '%b' "$seed" >"$work/corpus/seed-$((count += 1))"
  done <"$root/tests/fuzz/seeds/$name.txt"

  if "$build/tests/fuzz/${name}_fuzzer" "$work/corpus" -dict="$work/dictionary" \
    -artifact_prefix="$work/" -seed="${KVKEEP_FUZZ_SEED:-1}" -max_total_time="$seconds" \
    -max_len=4096 -entropic_scale_per_exec_time=1 \
    -timeout=120 -rss_limit_mb=2048 -malloc_limit_mb=512 >"$work/log" 2>&1; then
    awk -v name="$name" '$2 == "DONE" {
      printf "%-7s %8d runs, %5d edges, %5d features\n", name, substr($1, 2), $4, $6 }' "$work/log"
  else
    grep -av '^#[0-9]' "$work/log" | tail -n 60
    echo "$name: FAILED; see $work/log"
    failed=1
  fi
done
exit $failed
