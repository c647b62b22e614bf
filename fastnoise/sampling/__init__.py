"""Samplers draw batches, and laws say what noise those have. Each built-in scheme has one file, with both."""
