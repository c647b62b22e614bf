"""Risks: the mean of a loss over stored rows or over a stream."""
