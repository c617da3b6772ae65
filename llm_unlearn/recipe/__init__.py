"""Typed settings, and the YAML files and overrides that they are read from."""
