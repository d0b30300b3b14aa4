"""`.vmfb` to results. Nothing here imports the compiler."""
