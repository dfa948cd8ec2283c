"""When photons arrive, and how they bunch."""
