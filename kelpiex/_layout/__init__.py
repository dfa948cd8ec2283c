"""The tables that say what our HDF5 formats hold."""
