"""Holds what every layer needs: errors, units, limits, paths, permissions, progress bars and signals."""
