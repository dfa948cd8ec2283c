"""From what a folder holds to the runs in it."""
