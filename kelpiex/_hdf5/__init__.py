"""The writer, reader and validator of any described format."""
