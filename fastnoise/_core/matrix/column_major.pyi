# Only Cython calls this module: see column_major.pxd.
