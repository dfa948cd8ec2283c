"""One HTML page on a folder of results."""
