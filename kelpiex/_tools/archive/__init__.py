"""Makes archives, and restores their files."""
