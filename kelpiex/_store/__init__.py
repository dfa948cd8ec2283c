"""Writes, reads and validates HDF5 files by walking a layout."""
