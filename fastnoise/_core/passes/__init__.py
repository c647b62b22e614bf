"""Losses, and the walks over rows that give gradients, moments and products."""

from .. import vector_folder

__path__.append(vector_folder(__path__[0]))
