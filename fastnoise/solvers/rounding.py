"""What the solvers take for mere rounding."""

EPSILON = 2.0**-52
# The roundings that a sum may collect and still count as zero.
ROUNDINGS = 16
# Below this share of its diagonal entry, a pivot of a Gram matrix has too few digits to tell it from 0.
FLAT_PIVOT = 1e-10
