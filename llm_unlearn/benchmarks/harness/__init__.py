"""Tasks of lm-evaluation-harness, such as WMDP and MMLU. The harness is an optional extra."""
