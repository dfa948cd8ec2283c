"""The camera's files: bytes, header, names and `metadata.json`."""
