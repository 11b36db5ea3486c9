"""What all backends share: the interface, executables, the workspace and errors."""
