# LoRA, with the base spread over at least four GPUs with 80 GB.
extends: ../llama-3.1-8b/tofu-forget10.yaml
model:
  name: meta-llama/Llama-3.3-70B-Instruct
  shard: true
seeds: [0]
finetune:
  lr: 2.0e-4
