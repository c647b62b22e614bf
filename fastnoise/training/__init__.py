"""Runs of stochastic gradient descent."""
