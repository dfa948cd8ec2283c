"""The coincidence peak, and the figures of a pair source."""
