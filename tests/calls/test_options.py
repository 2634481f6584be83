"""A step's options are checked where it is defined."""

from datetime import timedelta

import pytest

from onceward import OncewardError, step


@pytest.mark.parametrize("options", [{"retries": -1}, {"timeout": timedelta(1)}, {"timeout": 0}])
def test_a_steps_unusable_option_is_refused_where_it_is_written(options):
    with pytest.raises(OncewardError, match=f"The {next(iter(options))} of len"):
        step(effect="read", **options)(len)


def test_a_steps_unknown_option_suggests_the_nearest():
    with pytest.raises(OncewardError, match="Did you mean 'approval'"):
        step(approve=True)(len)
