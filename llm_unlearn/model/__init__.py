"""Loading a model, and everything that runs one."""
