"""Minimisers and curvatures of linear problems."""
