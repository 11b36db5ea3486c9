"""From a user's files to batches.

`readers` and `records` find documents, `tokenizers` and `chat` encode them, and `cache` keeps the
ids. `sequences` cuts and packs those, `order` shuffles and mixes, and `batches` serves the ranks.
"""
