extends: tofu-forget05.yaml
data:
  forget: forget10
unlearn:
  epochs: 4  # twice the rows
audit:
  forget: forget10_perturbed
  holdout: holdout10
