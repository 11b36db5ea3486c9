# Text as GPT-2 tokens. Set data.path.
tokenizer: openai-community/gpt2
