"""What every layer needs from the machine: processes, files and progress."""
