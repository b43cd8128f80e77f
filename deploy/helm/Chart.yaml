apiVersion: v2
name: kvkeep
description: Replicas of kvkeep behind vllm-router, with a Valkey that they share
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
