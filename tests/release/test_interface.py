"""Every recorded release's names, arguments and flags are still there."""

import dataclasses

import pytest

import pallas_kernels
import qwen3_jax as qj
from tests.release.interface import broken_promises, describe
from tests.release.record import RECORDS

RELEASES = {path.parent.name: path.read_text("utf-8").splitlines() for path in sorted(RECORDS.glob("*/interface.txt"))}


@pytest.mark.sample
@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_interface_is_kept(release):
    assert broken_promises(RELEASES[release], describe()) == []


def test_changes_to_the_package_are_noticed(monkeypatch):
    @dataclasses.dataclass
    class Position:
        lengths: object
        slots: object
        cos: object
        sin: object

    monkeypatch.setattr(pallas_kernels, "Position", Position)
    monkeypatch.setattr(qj, "__all__", [name for name in qj.__all__ if name != "score"])
    monkeypatch.setattr(qj, "named_config", lambda size: None)
    monkeypatch.delattr(qj.Chat, "fork")
    assert set(broken_promises(RELEASES["3f3126d"], describe())) >= {
        "pallas_kernels.Position: slots is no longer at position 0",
        "pallas_kernels.Position no longer has rope_dim",
        "qwen3_jax.score can no longer be called",
        "qwen3_jax.named_config: no longer takes name",
        "qwen3_jax.Chat.fork can no longer be called",
    }


@pytest.mark.parametrize(
    ("released", "current"),
    [
        ("f(a, b=1, *, c=2)", "f(a, b=1, new=0, *, newer=0, c=2, **more)"),
        ("f(a, *, b)", "f(a=1, b=2)"),
        ("f(*, a=...)", "f(*, a=None)"),
        ("C has a, b", "C has b, new, a"),
        ("run(file, /, *, --json=False)", "run(path, more=None, /, *, --new <value>=None, --json=False)"),
    ],
)
def test_additions_pass(released, current):
    assert broken_promises([released], [current, "new()"]) == []


@pytest.mark.parametrize(
    ("released", "current", "fault"),
    [
        ("f(a)", "g(a)", "f can no longer be called"),
        ("f(a, b=1)", "f(a, **more)", "f: no longer takes b"),
        ("f(a)", "f(a=0, /)", "f: no longer takes a"),
        ("f(a, b=1)", "f(a, new=0, b=1)", "f: b is no longer at position 1"),
        ("f(a, b=1)", "f(a, *, b=1)", "f: b is no longer at position 1"),
        ("f(*, a=())", "f(*, a=(1,2))", "f: the default of a was () and is (1,2)"),
        ("f(*, a=...)", "f(*, a)", "f: a is now required"),
        ("f()", "f(*, new)", "f: the new new has no default"),
        ("C has a, b", "C has a", "C no longer has b"),
        ("C has a", "C.a()", "C no longer has a"),
        ("E has STOP=1", "E has STOP=2", "E no longer has STOP=1"),
        ("C is Exception", "C()", "C no longer is Exception"),
        ("run(*, --json=False)", "run(*, --json <value>=False)", "run: no longer takes --json"),
        ("run(a, b=None, /, *)", "run(a, /, *, --b <value>=None)", "run: no longer takes b"),
    ],
)
def test_removals_and_incompatible_changes_fail(released, current, fault):
    assert broken_promises([released], [current]) == [fault]
