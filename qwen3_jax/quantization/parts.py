"""Each part of a `Mixed` stack as a parameter of its own, which is how they are read, rounded, placed and stored."""

from collections.abc import Mapping
from typing import Any

from pallas_kernels.common.mixed import Mixed


def part_path(path: str, number: int) -> str:
    return f"{path}/{number}"


def in_parts(params: Mapping[str, Any]) -> dict[str, Any]:
    """Parameters by path, with the parts of each `Mixed` one in its place."""
    found: dict[str, Any] = {}
    for path, param in params.items():
        if isinstance(param, Mixed):
            found |= {part_path(path, number): part for number, part in enumerate(param.parts)}
        else:
            found[path] = param
    return found


def from_parts(params: Mapping[str, Any], changed: Mapping[str, Any]) -> dict[str, Any]:
    """`params`, with these in the place of some of `in_parts(params)`."""

    def joined(path: str, param: Any) -> Any:
        if not isinstance(param, Mixed):
            return changed.get(path, param)
        parts = (changed.get(part_path(path, number), part) for number, part in enumerate(param.parts))
        return Mixed(tuple(parts), param.patterns)

    return {path: joined(path, param) for path, param in params.items()}
