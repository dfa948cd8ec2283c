"""Runs tasks on threads, local workers or batch systems."""
