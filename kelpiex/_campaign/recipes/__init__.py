"""Reads and validates recipe files, and finds the analyses that they ask for."""
