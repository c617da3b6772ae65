"""Losses and closed-form edits: tensors in, tensors out."""
