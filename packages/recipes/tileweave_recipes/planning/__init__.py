"""What `tileweave plan` builds, compares and shows."""
