# Where tests/clients runs. The two coding agents come in their makers' own wheels.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch-cpu=2.14 # This one has no CUDA, and is a tenth of the size.
  - pip
  - pip:
      - accelerate==1.16.0
      - anthropic==2.25.0
      - claude-agent-sdk==0.2.205
      - gguf==0.17.1
      - langchain==1.7.1
      - langchain-openai==1.8.11
      - litellm==1.115.1
      - lm-eval[api]==0.4.13
      - openai==3.77.0
      - openai-agents==0.30.0
      - openai-codex-cli-bin==0.173.0
      - pydantic-ai-slim[openai]==2.85.0
      - pytest==9.1.1
      - transformers==5.27.1
