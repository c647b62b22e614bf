"""The inner loops of SGD and of coordinate descent."""

from .. import vector_folder

__path__.append(vector_folder(__path__[0]))
