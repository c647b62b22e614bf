# Only Cython calls this module: see shuffle.pxd.
