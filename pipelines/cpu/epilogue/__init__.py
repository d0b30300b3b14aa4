"""The pointwise ops behind a kernel's head, computed in registers."""
