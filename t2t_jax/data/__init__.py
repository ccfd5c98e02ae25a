"""From corpora to packed batches of token ids."""
