"""Mock machines: kernel drivers, command processors and execution engines (docs/mockgpu.md)."""
