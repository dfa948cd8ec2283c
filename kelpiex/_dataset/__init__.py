"""Opens a run as a lazy Dataset, follows its selections, and is xarray's entry point."""
