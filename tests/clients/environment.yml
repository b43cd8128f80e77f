# Where tests/clients runs. The two coding agents come in their makers' own wheels.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - anthropic==2.25.0
      - claude-agent-sdk==0.2.205
      - gguf==0.17.1
      - langchain==1.7.1
      - langchain-openai==1.8.11
      - litellm==1.115.1
      - openai==3.77.0
      - openai-agents==0.30.0
      - openai-codex-cli-bin==0.173.0
      - pydantic-ai-slim[openai]==2.85.0
      - pytest==9.1.1
