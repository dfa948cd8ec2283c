"""Reads the camera's files: their bytes, header and names, and `metadata.json`."""
