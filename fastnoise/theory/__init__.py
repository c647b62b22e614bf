"""Bounds, steady states, recommendations, and the catalogue of checks."""
