"""Run proofs at full size: python -m tests.proofs [NAME ...] [--size N] [--store sqlite]"""

import argparse
import asyncio
import tempfile
from contextlib import ExitStack

from tests.proofs.proofs import FULL_SIZES
from tests.proofs.stage import staged
from tests.support.databases import Postgres


async def prove(proof, size, url, server):
    async with staged(url, server) as stage:
        print(f"{proof.__name__}: no faults; {dict(await proof(stage, size))}", flush=True)


def main():
    proofs = {proof.__name__: proof for proof in FULL_SIZES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(proofs))
    parser.add_argument("--size", type=int)
    parser.add_argument("--store", choices=["postgres", "sqlite"], default="postgres")
    options = parser.parse_args()
    if unknown := set(options.names) - proofs.keys():
        parser.error(f"no proof is called {unknown.pop()}")
    # A process that is frozen while it writes to SQLite holds up all the others.
    usual = [name for name in proofs if options.store != "sqlite" or name != "frozen_owners"]
    for proof in map(proofs.get, options.names or usual):
        with ExitStack() as stack:
            if options.store == "sqlite":
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                server, url = None, f"sqlite:///{folder}/store.db"
            else:
                server = stack.enter_context(Postgres())
                url = server.url()
            asyncio.run(prove(proof, options.size or FULL_SIZES[proof], url, server))


if __name__ == "__main__":
    main()
