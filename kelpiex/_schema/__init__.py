"""How the datasets of a format are described, and the fields that results share."""
