# One node of eight accelerators.
ep: 8
