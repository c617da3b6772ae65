"""The stages that the commands and `run` share, and the folders that they write."""
