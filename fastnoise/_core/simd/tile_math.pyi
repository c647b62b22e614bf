# Only Cython calls this module: see tile_math.pxd.
