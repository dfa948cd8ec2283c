"""`kelpiex reprocess --watch`: follows an acquisition."""
