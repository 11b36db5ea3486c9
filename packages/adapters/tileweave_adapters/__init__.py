"""What the adapters share. It loads no training framework, and is not an interface for users."""
