"""The one training loop, the phases that it runs, and its checkpoints."""
