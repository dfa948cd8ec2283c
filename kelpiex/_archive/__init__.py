"""A run in one HDF5 file: its hits as a list, and all else that its raw files hold kept apart."""
