"""The fit of the coincidence peak."""
