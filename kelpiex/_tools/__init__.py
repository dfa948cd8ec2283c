"""Does the work of the commands archive, restore, convert, check, calibrate and demo."""
