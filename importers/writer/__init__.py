"""Writing TOSA, for any importer."""
