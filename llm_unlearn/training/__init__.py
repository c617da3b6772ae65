"""The one training loop, what it minimises, and how it survives being killed."""
