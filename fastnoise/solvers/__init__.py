"""Minimisers, Hessians and eigenvalues of a linear `Problem`. `minimization` says which solver takes which."""
