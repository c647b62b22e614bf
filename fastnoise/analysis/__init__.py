"""Exact and measured noise, checks, estimators, SGD runs and sweeps."""
