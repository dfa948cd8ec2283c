"""Writes real-format folders with known truth."""
