"""The histogram of time differences: its accidentals, its peak, and the pairs that it misses."""
