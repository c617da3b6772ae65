"""Approximations of the retain curvature behind one interface, and how they are estimated."""
