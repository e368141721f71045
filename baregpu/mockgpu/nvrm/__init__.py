"""NVIDIA's kernel driver: the resource manager (RM) and unified memory (UVM), after the open modules of 580.142."""
