"""Where tasks run: threads, local workers and batch systems."""
