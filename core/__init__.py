"""What every other folder may import. It needs numpy, and nothing of IREE."""
