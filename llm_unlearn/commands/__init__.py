"""One file a command, each read from top to bottom, and the job that they all start from."""
