"""A run in one HDF5 file: its hits as a list, and all else that its raw files hold kept apart."""

# It registers how analyses read archived files, also in a worker that has only unpickled one.
from kelpiex._sources import archive  # noqa: F401
