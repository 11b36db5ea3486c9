"""One training job: its checks, its loop and its checkpoints."""
