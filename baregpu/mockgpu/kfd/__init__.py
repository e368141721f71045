"""The amdkfd and amdgpu kernel drivers. Sources are named as in Linux 6.12, under drivers/gpu/drm/amd."""
