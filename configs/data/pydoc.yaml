# The English text of Python's own help topics, as bytes. It needs no download.
path: null
tokenizer: bytes
