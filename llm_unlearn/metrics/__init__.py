"""Measurements of a model, and of scores against measured changes."""
