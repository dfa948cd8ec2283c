"""Reads an archive: a run in one HDF5 file, with its hits as a list and all other bytes kept apart."""
