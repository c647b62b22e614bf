from Cython.Build import cythonize
from setuptools import setup

import fastnoise

setup(name="saga", ext_modules=cythonize("saga.pyx", include_path=[fastnoise.get_include()]))
