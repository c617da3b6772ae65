# LoRA, on any number of GPUs with 40 GB. The settings are the 1B model's, and are not tuned.
extends: ../llama-3.2-1b/tofu-forget10.yaml
model:
  name: meta-llama/Llama-3.1-8B-Instruct
rank:
  scores: [forecast, loss]
