"""TOFU (Maini et al., 2024): its metrics, how a model is evaluated, and published logs."""
