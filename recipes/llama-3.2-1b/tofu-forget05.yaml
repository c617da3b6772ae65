extends: tofu-forget01.yaml
data:
  forget: forget05
unlearn:
  batch_size: 32  # five times the rows in about as many steps
audit:
  forget: forget05_perturbed
  holdout: holdout05
