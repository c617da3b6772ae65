"""The audit: the evidence gathered from each model, the attacks, and the verdict."""
