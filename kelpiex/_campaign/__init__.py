"""Work on whole folders: checking, converting and reprocessing."""
