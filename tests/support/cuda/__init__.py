"""A CUDA emulator: a stand-in libcuda that interprets PTX. docs/targets.md says how to use and extend it."""
