"""Telling a request that has changed by itself from one that someone has edited.

The code is compared first. Where that is the same, a prompt may still come from a file. So other
words in the instructions or the prompt, another model, or other tools or settings count as an edit.
Other numbers, dates and ids do not, and neither do other messages before the prompt.
"""

from __future__ import annotations

import calendar
import re
from typing import Any

CURE = (
    "The code is the same, so a clock or an id in the prompt, or the library's own "
    "session or checkpointer, may have changed it. Get such a value from a @durable.tool, or pass "
    "it to the function. To pay for the request as it is now: onceward resume {run} --recheck"
)
_DATE_WORDS = [*calendar.day_name, *calendar.day_abbr, *calendar.month_name, *calendar.month_abbr]
_DATES = "|".join(re.escape(word) for word in _DATE_WORDS if word)
# A word with a digit in it, part of a hexadecimal id, part of a date, or white space.
_PASSING = re.compile(rf"\b(?:[^\W\d]*\d\w*|[a-f]{{4,}}|[AP]M|{_DATES})\b|\s")


def wording(shown: dict[str, Any], facts: dict[str, Any]) -> tuple[Any, ...]:
    """It is the same for two requests unless one is an edit of the other, or another request.

    `shown` and `facts` are the arguments and the value in a request's record.
    """
    texts = (_PASSING.sub("", shown.get(name, "")) for name in ("instructions", "prompt"))
    return facts.get("settings"), facts["follows"], *texts
