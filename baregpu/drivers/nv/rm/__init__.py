"""NVIDIA's resource manager (RM), and the transport that reaches it through the kernel driver's ioctls."""
