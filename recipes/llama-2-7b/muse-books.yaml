# MUSE's published Books models, with the settings of News.
extends: muse-news.yaml
model:
  name: muse-bench/MUSE-Books_target
  base: null  # a base must not have seen the books, and Llama 2 may have
data:
  source: muse-bench/MUSE-Books
retrain:
  model: muse-bench/MUSE-Books_retrain
