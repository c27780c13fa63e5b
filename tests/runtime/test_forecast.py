"""What the forecast expects after the passes that it has seen. Each letter is a need."""

import random
import string
from itertools import islice

import pytest

from trainer_plugins.runtime.forecast import Forecast, GuardedForecast


def expectations(forecast, needs, backward=False):
    """Runs a pass, and returns the next needs that were expected after each one."""
    found = []
    for need in needs:
        forecast.note([need], backward=backward)
        found.append("".join(islice(forecast.coming(), 30)))
    forecast.end_pass()
    return found


def rests(needs):
    return [needs[index + 1 :] for index in range(len(needs))]


@pytest.mark.parametrize("seed", range(5))
def test_one_step_teaches_the_order_of_each_direction(seed):
    chance, forecast = random.Random(seed), Forecast()
    forward, backward = ("".join(chance.sample(string.ascii_letters[:12], 12)) for _ in range(2))
    assert expectations(forecast, forward) == expectations(forecast, backward, backward=True) == [""] * 12
    assert expectations(forecast, forward) == rests(forward)
    assert expectations(forecast, backward, backward=True) == rests(backward)


def test_a_tied_table_has_its_own_sequel_each_time():
    forecast = Forecast()
    expectations(forecast, "EabE")
    assert expectations(forecast, "EabE") == rests("EabE")


@pytest.mark.parametrize("changed", ["abxd", "ab", "abcde"], ids=["another expert", "shorter", "longer"])
def test_the_latest_pass_counts(changed):
    forecast = Forecast()
    expectations(forecast, "abcd")
    expectations(forecast, changed)
    assert expectations(forecast, changed) == rests(changed)


def test_turning_round_ends_a_pass():
    forecast = Forecast()
    expectations(forecast, "abc")
    forecast.note("ab", backward=False)
    forecast.note("ba", backward=True)
    assert expectations(forecast, "ab") == ["b", ""]


def test_a_loop_over_the_layers_is_foreseen_within_its_first_pass():
    assert expectations(Forecast(), "abcabc")[-1] == "abc" * 10


def test_a_guarded_forecast_is_silent_while_it_is_wrong():
    chance, forecast = random.Random(0), GuardedForecast()
    routes = ["".join(sorted(chance.sample("abcdefgh", 4))) for _ in range(12)]
    assert not any([any(expectations(forecast, route)) for route in routes][4:])
    for _ in range(15):
        expectations(forecast, "abcdefgh")
    assert expectations(forecast, "abcdefgh") == rests("abcdefgh")
