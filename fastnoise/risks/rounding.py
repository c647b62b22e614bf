"""What the solvers take for mere rounding."""

EPSILON = 2.0**-52
# The roundings that a sum may collect and still count as zero.
ROUNDINGS = 16
