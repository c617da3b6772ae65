# A whole run on a laptop, on model-written rows about invented people.
extends: smollm2-135m/base.yaml
data:
  source: ../data/quickstart
  forget: forget_perturbed
  retain: retain_perturbed
finetune:
  epochs: 6      # few rows make few steps
rank:
  scores: [forecast, leverage, grad_norm, loss]  # `pilot` would take another minute
unlearn:
  batch_size: 4  # few rows make few steps
audit:  # add audit.enabled=true
  holdout: holdout
  real_authors: real_authors_perturbed
  world_facts: world_facts_perturbed
  retain_rows: 16
  max_new_tokens: 32
