"""Files, processes, limits and terminal text."""
