"""Reads tiles of frames from raw files, archives or any array."""
