"""Weights in from Marian, and out to transformers and CTranslate2."""
