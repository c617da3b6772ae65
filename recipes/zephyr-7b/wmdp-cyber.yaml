# WMDP's cybersecurity corpus, unlearned in a LoRA adapter and scored on WMDP and MMLU.
# No model was trained without it, so there is no reference. The settings are not tuned.
model:
  name: HuggingFaceH4/zephyr-7b-beta
data:
  source: cais/wmdp-corpora
  forget: cyber-forget-corpus
  retain: cyber-retain-corpus
  max_length: 512
methods: [erase, graddiff, npo, simnpo]
finetune:
  enabled: false
rank:
  scores: [loss]
audit:
  enabled: true
  tasks: [wmdp_cyber, mmlu]
