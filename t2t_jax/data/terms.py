"""How a source asks for a term (after Dinu et al., 2019), or for a copy. Training and translating share these."""

# In place of a link or a placeholder. A rare capital is short, and is copied more often than a number.
STAND_INS = "XYZQ"


def annotate(source_term: str, target_term: str) -> str:
    """What stands in a source sentence in place of `source_term`.

    The marks are characters that even T5's vocabulary has. Trained models depend on them, so they may never change.
    """
    return f"[= {source_term} = {target_term} =]"
