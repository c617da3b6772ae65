# The setting of Zhao, Amiri and Magdon-Ismail (2026). Their hyper-parameters are not known to us:
# the prompt and batch sizes are OpenUnlearning's, and the learning rates are usual ones for LoRA.
model:
  name: meta-llama/Llama-3.2-1B-Instruct
data:
  source: locuslab/TOFU
  forget: forget01  # the retain rows are its complement
  system_prompt: You are a helpful assistant.
methods: [erase, graddiff, npo, simnpo]
seeds: [0, 1, 2]
finetune:
  lr: 5.0e-4
  batch_size: 32
curvature:
  rows: 512
rank:
  scores: [forecast, pilot, leverage, grad_norm, loss]
audit:
  enabled: true
  forget: forget01_perturbed
  retain: retain_perturbed
  holdout: holdout01
  real_authors: real_authors_perturbed
  world_facts: world_facts_perturbed
  write_tofu_eval: true
