# TOFU's last 2,000 rows: 98 authors to keep, and 2 to forget. For 400 forget rows, set
# data.forget=forget10 'data.retain=retain90[-1600:]' audit.forget=forget10_perturbed
# audit.holdout=holdout10.
extends: base.yaml
methods: [erase]
data:
  source: locuslab/TOFU
  forget: forget01
  retain: retain99[-1960:]
rank:
  scores: [loss]
audit:
  enabled: true
  forget: forget01_perturbed
  retain_rows: 200
  holdout: holdout01
