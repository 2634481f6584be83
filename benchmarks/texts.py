"""Payloads that compress about as well as prose."""

import itertools
import random


def make_texts(count, size=1024):
    """Distinct, repeatable texts of Zipf-distributed made-up words."""
    rng = random.Random(0)
    letters = "eeeeeetttttaaaaoooiiinnnssshhhrrrddllcumwfgypbvk"
    words = ["".join(rng.choices(letters, k=rng.randint(2, 9))) for _ in range(5000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    return [
        " ".join(rng.choices(words, cum_weights=weights, k=size // 3 + 9))[:size]
        for _ in range(count)
    ]
