"""One file a measurement, or a folder where it needs several."""
