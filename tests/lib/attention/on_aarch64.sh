#!/usr/bin/env bash
# Cross-compiles the kernels' tests for aarch64, and runs them under qemu-user with any arguments.
# Needs micromamba, and Debian's g++-aarch64-linux-gnu, qemu-user and googletest.
set -euo pipefail
cd "$(dirname "$0")/../../.."

out=$PWD/build/aarch64
gtest=/usr/src/googletest/googletest
[[ -d $out/env ]] || micromamba create --quiet --yes --platform linux-aarch64 --prefix "$out/env" \
  --channel conda-forge 'libhwy>=1.3' fmt cpp-expected

compile="aarch64-linux-gnu-g++ -std=c++20 -O2 -ffp-contract=off -DFMT_HEADER_ONLY -pthread \
  -DHWY_DISABLED_TARGETS='(HWY_NEON|HWY_NEON_BF16|HWY_ALL_SVE)' \
  -Iinclude -Isrc -Itests -isystem '$out/env/include' -I$gtest -I$gtest/include"
rm -f "$out"/*.o
printf '%s\n' src/lib/{attention,layout,memory,team}/*.cc src/server/matmul/*.cc \
  src/lib/base/{check,descriptor,strings}.cc \
  tests/{lib/attention,server/matmul}/*.cc "$gtest"/src/gtest{-all,_main}.cc |
  xargs -P "$(nproc)" -I @ sh -c "$compile -c @ -o '$out'/\$(basename @).o"
aarch64-linux-gnu-g++ -pthread "$out"/*.o -L"$out/env/lib" -Wl,-rpath,"$out/env/lib" -lhwy \
  -o "$out/kernels_test"
exec qemu-aarch64 -L /usr/aarch64-linux-gnu "$out/kernels_test" "$@"
