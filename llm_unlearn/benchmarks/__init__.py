"""Published benchmarks, one module or folder each, and the tasks of lm-evaluation-harness."""
