"""TOSA files of every format and generation, read into a Document."""
