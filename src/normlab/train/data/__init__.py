"""From files to tokens: read, clean, split, tokenize, and draw batches."""
