"""Tables that stay on disk, of which each step reads only its own rows: embeddings of tokens and of n-grams."""
