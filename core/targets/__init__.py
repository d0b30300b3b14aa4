"""What code can be compiled for, as both the compiler and the runtime know it."""
