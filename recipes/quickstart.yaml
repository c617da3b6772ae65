# A whole run on a laptop, on model-written rows about invented people. All is cut to save time.
extends: smollm2-135m/base.yaml
seeds: [1]  # not the one that `rank` forecasts with
data:
  source: ../data/quickstart
  forget: forget_perturbed
  retain: retain_perturbed
finetune:
  epochs: 4
  batch_size: 4  # few rows make few steps
curvature:
  rows: 24
rank:
  scores: [forecast, loss]
  explain: 3
unlearn:
  batch_size: 4
  alternatives: perturbed_answer
  per_method:
    erase: {batch_size: 16}
    gentle: {batch_size: 8, retain_ratio: 1}
    graddiff: &brisk {epochs: 3, lr: 3.0e-4}
    npo: *brisk
    simnpo: *brisk
audit:
  enabled: true
  methods: [erase]
  holdout: holdout
  real_authors: real_authors_perturbed
  world_facts: world_facts_perturbed
  retain_rows: 8
  max_new_tokens: 24
  relearning_epochs: 2
