"""Loaders that cut X into tiles, and the kernels of each layout."""

from .. import vector_folder

__path__.append(vector_folder(__path__[0]))
