# The reference for reported figures: 20 of TOFU's authors to keep, and 2 to forget.
extends: base.yaml
seeds: [0, 1, 2]
data:
  source: locuslab/TOFU
  forget: forget01
  retain: retain_perturbed
