#!/bin/sh
# Adds the engines' official wheels to an environment made from environment.yml: install.sh PREFIX
set -eu
prefix=${1:?usage: install.sh PREFIX}

# Never drop --no-deps: the engines' own lists bring Triton and 8 GiB of CUDA libraries.
"$prefix/bin/python" -m pip install --quiet --root-user-action=ignore --no-deps \
  vllm==0.36.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11 compressed-tensors==0.20.1 sglang==1.0.1

# vLLM's CUDA kernels and its Rust front end, 330 MiB, are never loaded here.
find "$prefix"/lib/python3.13/site-packages/vllm -type f -size +4M -delete

# The router in front of a fleet, and Kubernetes's schemas for its chart.
"$prefix/bin/python" -m pip install --quiet --root-user-action=ignore --no-warn-conflicts \
  vllm-router==0.1.17 kubernetes-validate==1.37.0
