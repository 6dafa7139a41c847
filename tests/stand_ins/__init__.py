"""What takes the place of an NVIDIA card on a machine without one."""
