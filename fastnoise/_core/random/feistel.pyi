# Only Cython calls this module: see bijection.pxd.
