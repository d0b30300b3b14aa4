"""Running IREE's compiler, and what is done to the module that it writes."""
