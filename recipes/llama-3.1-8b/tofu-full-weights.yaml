# All weights, spread over at least four GPUs with 80 GB.
extends: ../llama-3.2-1b/tofu-full-weights.yaml
model:
  name: meta-llama/Llama-3.1-8B-Instruct
  shard: true
