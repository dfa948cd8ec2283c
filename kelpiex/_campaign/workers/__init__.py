"""Where the tasks of a campaign run."""
