"""How a source sentence asks for a term's translation (after Dinu et al., 2019). Training and glossaries share it."""


def annotate(source_term: str, target_term: str) -> str:
    """What stands in a source sentence in place of `source_term`.

    The marks are characters that even T5's vocabulary has. Trained models depend on them, so they may never change.
    """
    return f"[= {source_term} = {target_term} =]"
