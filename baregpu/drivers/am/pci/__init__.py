"""AMD cards over bare PCIe, with no kernel driver. `gpu.py` holds the boot sequence; docs/amd-pci.md explains it.

File names in parentheses are those of Linux's amdgpu.
"""
