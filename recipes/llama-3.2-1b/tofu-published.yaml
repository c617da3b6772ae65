# From OpenUnlearning's fully fine-tuned checkpoints. Each result is a merged model.
extends: tofu-forget10.yaml
model:
  name: open-unlearning/tofu_Llama-3.2-1B-Instruct_full
  base: meta-llama/Llama-3.2-1B-Instruct
  tokenizer: meta-llama/Llama-3.2-1B-Instruct
finetune:
  enabled: false
retrain:  # with another data.forget, name its retain95 or retain99 model here
  model: open-unlearning/tofu_Llama-3.2-1B-Instruct_retain90
