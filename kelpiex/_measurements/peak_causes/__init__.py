"""Why a coincidence peak is wide."""
