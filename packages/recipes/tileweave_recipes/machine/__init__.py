"""What this machine has, and how ranks start and stop on it."""
