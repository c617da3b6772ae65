# All weights are trained, with OpenUnlearning's rates, warm-up, weight decay and epochs.
extends: tofu-forget10.yaml
lora:
  enabled: false
finetune:
  lr: 1.0e-5
  warmup_epochs: 1
  weight_decay: 0.01
rank:
  scores: [loss]
unlearn:
  epochs: null
  per_method:
    graddiff: &published
      {epochs: 10, lr: 1.0e-5, schedule: linear, warmup_epochs: 1, weight_decay: 0.01}
    npo: *published
    simnpo: *published
