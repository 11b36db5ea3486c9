"""From a user's files to batches: `text` and `indexed` read, `corpus` caches, `batches` orders."""
