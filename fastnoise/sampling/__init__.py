"""One scheme a file: its draws, its corrections, its exact noise and its possible batches."""
