"""A folder's tables as one offline page."""
