"""The job, as every framework runs it: review each file, verify each review, then summarise.

python -m benchmarks.paid.job SUBJECT PATTERN EVENT URL

It runs in a folder that holds the files and the last prompt. EVENT is "first", or what has
happened since the first attempt.
"""

import asyncio
import functools
import hashlib
import importlib
import json
import os
import sys
from pathlib import Path


def file_names(folder=Path()):
    return sorted(path.name for path in (folder / "files").iterdir())


def read(name, folder=Path()):
    return (folder / "files" / name).read_text()


def wording(folder=Path()):
    return (folder / "wording.txt").read_text()


def review_prompt(name, text):
    return f"Review {name} which reads: {text}"


def verify_prompt(name, review):
    return f"Verify {name} against this review: {review}"


def summary_prompt(wording, verdicts):
    return f"{wording}: {' '.join(verdicts)}"


def fingerprint(*texts):
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:16]


@functools.cache
def _client():
    from openai import AsyncOpenAI

    return AsyncOpenAI(max_retries=0)


async def ask(prompt):
    """How the peers reach the model, inside their own steps."""
    from openai import APIError

    messages = [{"role": "user", "content": prompt}]
    try:
        reply = await _client().chat.completions.create(
            model="loopback", messages=messages, max_completion_tokens=100
        )
    except APIError as error:
        raise RuntimeError(error.message) from None  # A plain error, which every peer can store.
    return reply.choices[0].message.content


async def main(subject, pattern, event, url):
    module = importlib.import_module(f"benchmarks.paid.on_{subject}")
    print(json.dumps(await getattr(module, pattern)(event, url)), flush=True)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
