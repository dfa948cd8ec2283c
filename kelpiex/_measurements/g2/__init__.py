"""The second-order correlation of two groups of pixels."""
