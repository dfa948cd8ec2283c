"""Turns tiles of frames into exact sums, and sums into results. It names no measurement."""
