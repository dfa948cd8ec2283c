"""Tiles of frames from raw files, archives or any array."""
