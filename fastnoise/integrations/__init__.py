"""PyTorch, scikit-learn, Dask and Numba. Each module imports its library only when it is used."""
