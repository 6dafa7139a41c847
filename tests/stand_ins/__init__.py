"""What takes the place of an NVIDIA GPU on a machine without one."""
