# Only Cython calls this module: see row_major.pxd.
