"""`kx.plot`, which draws any result."""
