"""Learning a provider's rate from its refusals, where nothing names it."""

import pytest

from onceward.models.rates import Guess


def send(guess, limit, count):
    """Requests to a provider that admits one in each 1/limit of a minute. Gives the refusals."""
    refused, room = 0, 0.0
    for number in range(1, count + 1):
        room = min(room + (limit / guess.per_minute if guess.per_minute else 0.01), 2)
        if room >= 1:
            room -= 1
            guess.served()
        else:
            refused += 1
            guess.refused(number, number)
    return refused


@pytest.mark.parametrize("limit", [20, 600, 30_000])
def test_the_guess_settles_near_the_limit_and_goes_once_that_is_lifted(limit):
    guess = Guess()
    assert send(guess, limit, 20_000) < 20_000 * 0.1
    assert limit * 0.7 < guess.per_minute < limit * 1.3
    for _ in range(400):
        guess.served()
    assert guess.per_minute == 0


def test_a_few_refusals_set_no_limit_and_an_outage_does_not_lower_one():
    guess = Guess()
    for number in range(100):
        guess.refused(number, number)
        guess.served()
    assert guess.per_minute == 0
    for number in range(100, 1000):
        guess.refused(number, number)
    assert guess.per_minute == 3000
