"""Shaders for Vulkan and Metal. They need only what every device has: 128 threads and 16 KB of shared memory."""
