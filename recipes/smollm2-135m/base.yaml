# What the SmolLM2 recipes share: the default beside three published methods, and every score.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
methods: [erase, graddiff, npo, simnpo]
curvature:
  damping: 10  # the best for `leverage` of 0.001 to 1,000, on other authors
rank:
  scores: [forecast, pilot, leverage, grad_norm, loss]
