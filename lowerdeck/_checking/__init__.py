"""The cross-check, the search for the op at fault, and their reports."""
