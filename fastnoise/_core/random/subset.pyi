# Only Cython calls this module: see subset.pxd.
