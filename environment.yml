name: kvkeep
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Tools
  - gxx=14.4.0
  - cmake=4.4.4
  - ninja=1.13.2
  - patchelf=0.19.2
  - clang-tools=22.1.0
  - clang-22=22.1.5 # For clang-tidy, the sanitizers and libFuzzer.
  - compiler-rt22=22.1.5
  - lld=22.1.6
  # Libraries
  - llama.cpp=9222=cpu*
  - libboost-devel=1.90.0
  - libhiredis=1.3.0
  - libhwy=1.4.0
  - libsodium=1.0.22
  - xxhash=0.8.3
  - nlohmann_json=3.12.0
  - cpp-expected=1.3.1
  - cli11=2.7.2
  - spdlog=1.17.0
  - fmt=12.1.0
  - prometheus-cpp=1.3.0
  - libcurl=8.23.0
  - indicators=2.3
  - icu=78.3
  - nanobind=2.12.0
  # Python helpers
  - python=3.12
  - gguf=0.17.1
  - numpy=2.5.4
  - huggingface_hub=1.32.0
  - httpx=0.28.1
  - filelock=4.2.0
  - tqdm=4.70.1
  - jinja2=3.1.6
  # Tests, benchmarks and lint
  - gtest=1.17.0
  - benchmark=1.9.5
  - openai=2.29.0
  - anthropic=1.4.0
  - pytest=9.1.1
  - pytest-xdist=3.8.0
  - pyyaml=6.0.3
  - curl=8.23.0
  - jq=1.8.2
  - valkey-server=9.1.0
  - ruff=0.16.9
  - mypy=1.20.0
