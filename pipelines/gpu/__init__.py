"""GPU code, written thread by thread. Vulkan and CUDA get the same, so a test of one speaks for both."""
