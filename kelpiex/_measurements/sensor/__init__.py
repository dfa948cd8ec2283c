"""The figures of a SPAD sensor beyond its dark counts: afterpulsing, blinking and uniformity."""
