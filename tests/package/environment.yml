# Where the package is installed for its tests. This PyTorch has no CUDA, and is a tenth of the size.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch=2.13.0=cpu_generic*
  - numpy
  - pytest=9.1.1
  - mypy=1.20.0
  - pip
  - pip:
      - peft==0.22.0
      - transformers==5.27.1
