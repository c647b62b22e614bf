"""The generator, and each scheme's draws."""

from .. import vector_folder

__path__.append(vector_folder(__path__[0]))
