"""The questions of the verdict, one a file. Each turns evidence into an `Answer`."""
