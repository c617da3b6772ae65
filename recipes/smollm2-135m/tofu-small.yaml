# The reference for reported figures: 20 of TOFU's authors to keep, and 2 to forget.
extends: base.yaml
seeds: [0, 1, 2]
data:
  source: locuslab/TOFU
  forget: forget01
  retain: retain_perturbed
retrain:
  seeds: [0, 1]  # the second gives the floor
audit:
  enabled: true
  seeds: [0]
  forget: forget01_perturbed
  retain_rows: 48
  holdout: holdout01
  real_authors: real_authors_perturbed
  world_facts: world_facts_perturbed
  write_tofu_eval: true
