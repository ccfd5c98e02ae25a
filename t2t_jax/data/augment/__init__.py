"""`train.augment`: changes to the training pairs, made to the ids of each window just before it is packed.

Start at `window.py`. It takes its changes from `noise.py` and `copying.py`, which find words by `pieces.py` and their
translations by `lexicon.py`. All of them work on the arrays of `ragged.py`.
"""
