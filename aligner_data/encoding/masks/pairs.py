"""Make the two sides of a pair share one prompt, token for token."""

import numpy as np

from aligner_data.encoding.passage import MaskedIds, Passage
from aligner_data.errors import BadRow


def share_prompt(passages: list[Passage], sides: list[MaskedIds]) -> list[MaskedIds]:
    """The sides with their first targets at one position, and equal ids before it.

    With the prompt "sun", the sides may be [sunset] and [sun][day]. Loss then starts at [sun] too: otherwise the
    pair would compare the probabilities of two texts under different conditions.
    """
    if not all(mask.any() for _, mask in sides):
        return sides
    prompt_length = min(passage.spans[0][0] if passage.spans else len(passage.text) for passage in passages)
    if not all(passage.text.startswith(passages[0].text[:prompt_length]) for passage in passages[1:]):
        raise BadRow(
            "The chat template renders the prompt differently before the chosen and the rejected reply, so the two "
            "cannot be compared. Set data.chat_template to one that does not rewrite earlier turns, such as chatml."
        )
    firsts = [int(mask.argmax()) for _, mask in sides]
    shared = min(firsts)
    for ids, _ in sides[1:]:
        differences = np.flatnonzero(sides[0][0][:shared] != ids[:shared])
        if len(differences):
            shared = int(differences[0])
    for (_, mask), first in zip(sides, firsts, strict=True):
        mask[shared:first] = True
    return sides
