# What the SmolLM2 recipes share: every method, and every score.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
methods: [graddiff, npo, simnpo]
rank:
  scores: [forecast, pilot, leverage, grad_norm, loss]
