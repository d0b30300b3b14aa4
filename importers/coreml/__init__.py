"""Core ML's containers: their folders, descriptions and pipelines."""
