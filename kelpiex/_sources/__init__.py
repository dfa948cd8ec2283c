"""Tiles of frames from raw files or array blocks, and selections of them."""
