"""Rows from files and the hub, their tokens, and batches of them."""
