"""Saves and loads results, and keeps the catalogue."""
