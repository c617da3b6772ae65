"""Approximations of the retain curvature, behind one interface. Tensors in, tensors out."""
