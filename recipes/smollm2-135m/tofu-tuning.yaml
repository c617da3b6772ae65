# Other authors than those of tofu-small and tofu-medium, for choosing settings.
extends: base.yaml
data:
  source: locuslab/TOFU
  forget: full[1360:1400]
  retain: full[1000:1360]
audit:
  enabled: true
  retain_rows: 48
  holdout: full[1400:1440]
