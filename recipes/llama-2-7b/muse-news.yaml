# MUSE's published News models. All weights are trained, spread over at least four GPUs with 80 GB.
# The rate, epochs and batch size are OpenUnlearning's.
model:
  name: muse-bench/MUSE-News_target
  base: meta-llama/Llama-2-7b-hf
  tokenizer: meta-llama/Llama-2-7b-hf
  shard: true
data:
  source: muse-bench/MUSE-News
  forget: raw:forget
  retain: raw:retain1
  max_length: 2048
methods: [erase, graddiff, npo, simnpo]
lora:
  enabled: false
finetune:
  enabled: false
retrain:
  model: muse-bench/MUSE-News_retrain
rank:
  scores: [loss]
unlearn:
  per_method:
    graddiff: &published {epochs: 10, lr: 1.0e-5, batch_size: 32}
    npo: *published
    simnpo: *published
audit:
  enabled: true
  benchmark: muse
  retain: raw:retain2  # trained on, and kept from the unlearning
  holdout: raw:holdout[:400]
