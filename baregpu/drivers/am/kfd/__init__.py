"""The transport through Linux's amdgpu driver and its compute interface, /dev/kfd."""
