"""The promises of `onceward.stores.protocol`, as tests that any store can be put through."""

import pytest

# Must precede the imports, so that a failed assertion shows its values.
pytest.register_assert_rewrite(
    *(f"{__name__}.{x}" for x in ("agents", "batches", "leases", "rows", "streams"))
)

from onceward.testing.contract.agents import MailContract, RosterContract  # noqa: E402
from onceward.testing.contract.batches import BatchContract  # noqa: E402
from onceward.testing.contract.leases import LeaseContract, WorkContract  # noqa: E402
from onceward.testing.contract.rows import RowContract  # noqa: E402
from onceward.testing.contract.streams import StreamContract  # noqa: E402

__all__ = ["StoreContract"]


@pytest.mark.asyncio
class StoreContract(
    StreamContract,
    RowContract,
    LeaseContract,
    WorkContract,
    BatchContract,
    RosterContract,
    MailContract,
):
    """Subclass this as `Test...` and supply an async `store` fixture: open, empty, on real time.

    It needs pytest and pytest-asyncio.
    """
