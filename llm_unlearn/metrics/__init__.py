"""Judging results: pure functions of tables and tensors."""
