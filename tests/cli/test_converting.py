"""A quick start changes neither how values are converted nor how objects are collected."""

from typing import Annotated, Literal

import pytest
import typer
from typer.core import TyperCommand
from typer.testing import CliRunner

from onceward.cli.converting import Command

NUMBERS = ["0", "1", "007", "10", "11", "-1", "2.0", "2.5", "1e1", "1_0", " 3", "٣", "nan", "", "x"]


def options(
    count: Annotated[int, typer.Option(min=1, max=10)] = 5,
    usd: float | None = None,
    role: Annotated[Literal["view", "operate"], typer.Option(case_sensitive=False)] = "view",
    redo: list[str] | None = None,
    link: bool = True,
):
    print(repr((count, usd, role, redo, link)))


@pytest.mark.parametrize(
    "words",
    [[name, text] for name in ("--count", "--usd") for text in NUMBERS]
    + [["--role", role] for role in ("operate", "OPERATE", "owner")]
    + [[], ["--no-link"], ["--redo", "a", "--redo", "1"]],
    ids=" ".join,
)
def test_a_value_is_taken_or_refused_as_typer_would(words):
    def outcome(cls):
        app = typer.Typer(rich_markup_mode=None)
        app.command(cls=cls)(options)
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        return result.exit_code, result.output

    assert outcome(Command) == outcome(TyperCommand)


def test_the_users_objects_are_collected_and_finalized(shell):
    shell.write("""
        import gc

        class Cycle:
            def __init__(self):
                self.me, self.file = self, open("effects.log", "w")

            def __del__(self):
                self.file.write("finalized")
                self.file.close()

        kept = Cycle()

        @workflow
        async def flow(ctx) -> bool:
            return gc.isenabled()
    """)
    assert shell.json("run", "flow.py")["output"] is True
    assert shell.effects == ["finalized"]
