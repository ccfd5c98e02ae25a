"""BLEU, chrF and bracket F1."""
