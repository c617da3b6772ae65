# What the SmolLM2 recipes share: every method, and every score.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
methods: [gentle, graddiff, npo, simnpo]
curvature:
  damping: 10  # the best for `leverage` of 0.001 to 1,000, on other authors
rank:
  scores: [forecast, pilot, leverage, grad_norm, loss]
