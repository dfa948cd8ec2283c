"""Gives the hits of a run as a table, and as files for other programs."""
