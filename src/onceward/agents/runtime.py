"""What agents need from the engine that runs them."""

from __future__ import annotations

from msgspec import Struct

from onceward.errors import OncewardError
from onceward.journal.calls import here
from onceward.models.catalog import BoundModel, Catalog
from onceward.models.protocol import Model


class Runtime(Struct, frozen=True):
    catalog: Catalog
    model: str | Model | None
    """The run's default."""

    def bind(self, model: str | Model | None) -> BoundModel:
        chosen = model or self.model
        if not chosen:
            raise OncewardError(
                "model.missing",
                "No model is set. Pass model= to the Engine or the agent, use --model or "
                "ONCEWARD_MODEL, or name one in onceward.toml.",
            )
        return self.catalog.resolve(chosen)


def runtime() -> Runtime:
    found: Runtime = here().execution.memo[Runtime]
    return found
