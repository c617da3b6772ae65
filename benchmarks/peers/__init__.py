"""The same work, done as the tools that people use today do it."""
