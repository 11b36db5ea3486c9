"""The single-launch Ascend kernels: checked and timed on a device, and modelled without one."""
