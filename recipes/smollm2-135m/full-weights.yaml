# The quickstart's rows, learned and unlearned in all of the model's weights.
extends: ../quickstart.yaml
methods: [erase, npo]
lora:
  enabled: false
finetune:
  lr: 2.0e-4
rank:
  scores: [loss]
unlearn:
  per_method:
    npo: {epochs: 8, lr: 4.0e-5, until_forgotten: true}
audit:
  methods: null
