"""Scores that rank rows before unlearning."""
