"""From a method's name and settings to the phases that unlearn a request."""
