"""Per-sample gradients, and the weighted reductions that give their moments."""
