"""BLEU and chrF, and whether two systems differ in them."""
