"""What a definition's hash covers, and what taking it costs."""

import argparse
import collections
import dataclasses
import datetime
import ipaddress
import tracemalloc
import types
from unittest import mock

import pytest

from onceward import workflow


def holding(value):
    @workflow
    async def held(ctx):
        return value

    return held.definition.traits


@dataclasses.dataclass
class Tenant:
    catalogue: list
    id: int


@pytest.mark.parametrize(
    "of",
    [
        bytearray,
        range,
        ipaddress.ip_address,
        lambda id: Tenant(list(range(5000)), id),
        lambda id: {"catalogue": list(range(5000)), "id": id},
        lambda id: types.MappingProxyType({"id": id}),
        lambda id: types.SimpleNamespace(id=id),
        lambda id: argparse.Namespace(id=id),
        lambda id: collections.deque([id]),
        lambda id: collections.ChainMap({"id": id}),
        lambda id: datetime.date(2027, 1, id),
    ],
)
def test_the_standard_library_s_data_tells_tenants_apart(of):
    assert holding(of(1)) == holding(of(1)) != holding(of(2))


@pytest.mark.parametrize(
    "of", [lambda id: [*range(5000), id], lambda id: iter([id]), lambda id: [10**5000, id]]
)
def test_what_cannot_be_read_whole_is_told_apart_by_the_arguments(of):
    def derived(**options):
        value = of(options["id"])

        @workflow
        async def held(ctx):
            return value

        return held.definition.traits

    assert derived(id=1) == derived(id=1) != derived(id=2)


def test_no_code_of_a_captured_object_runs():
    ran = []

    def trap(self, *_):
        ran.append(self)
        raise RuntimeError("outside a request")

    methods = dict.fromkeys(("__getattr__", "__repr__", "__str__", "__iter__", "items"), trap)
    proxy = type("Proxy", (), {"__class__": property(trap), "__dict__": property(trap), **methods})
    others = [type("Mine", (base,), methods)() for base in (str, dict, list, set, object)]
    for value in (proxy(), {proxy()}, *others, mock.Mock(spec=holding)):
        holding(value)
    assert len(ran) == 0


def test_a_large_capture_is_not_copied():
    large = [bytes(20_000_000), "x" * 20_000_000, ["x" * 100_000] * 500, set(range(300_000))]
    tracemalloc.start()
    for value in large:
        holding(value)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15_000_000
