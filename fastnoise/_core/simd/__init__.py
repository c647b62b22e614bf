"""The vector type, and arithmetic on arrays that is written with it."""

from .. import vector_folder

__path__.append(vector_folder(__path__[0]))
