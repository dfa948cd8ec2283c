"""Maps of rates: hits, dark counts and on-chip cross-talk."""
