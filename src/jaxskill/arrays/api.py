"""Look at arrays from Python. `array_info` returns the rows of `jaxskill array-info`; the others print panels."""

from __future__ import annotations

import collections
import os
import sys
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from rich.console import Console
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from jaxskill.answer import Remarks, show_bytes
from jaxskill.arrays import sources
from jaxskill.arrays.layout import ArrayInfo, array_row, type_facts
from jaxskill.launch.target import looks_like_type, parse_mesh, parse_type
from jaxskill.probe import array_facts, frames
from jaxskill.probe.array_facts import Facts, Placement
from jaxskill.probe.hooks import internals

SMALL_BYTES = 1024

config = types.SimpleNamespace(assign_labels_to_arrays=True)
_labels: dict[int, tuple[weakref.ref[Any], str]] = {}


def array_info(
    value: Any,
    name: str | None = None,
    *,
    mesh: str | Mapping[str, int] | None = None,
    stats: bool = False,
    picture: bool = False,
) -> ArrayInfo | list[ArrayInfo]:
    """The row of one array, or of a type such as "f32[8@x]" on `mesh`; a list of rows for a pytree or a file."""
    if isinstance(value, str) and looks_like_type(value) and not os.path.exists(value):
        text = ",".join(f"{axis}={size}" for axis, size in mesh.items()) if isinstance(mesh, Mapping) else mesh
        axes = parse_mesh(text or None)
        return array_row(type_facts(parse_type(value, axes), axes), name or value, picture=picture)
    if isinstance(value, (str, os.PathLike)):
        return [
            array_row(facts, key, picture=picture)
            for key, facts in sources.read_file(os.fspath(value), Remarks(), stats=stats)
        ]
    rows = [
        array_row(array_facts.describe(array, stats=stats, value=True), path, picture=picture)
        for path, array in _arrays_in(value, name)
    ]
    return rows[0] if array_facts.kind_of(value) else rows


def sharding_info(arr: Any, name: str | None = None) -> None:
    """Print the type and sharding of an array, or of each array in a pytree.

    Inside jit, the panel appears when the function is compiled, with the sharding that the compiler chose.
    """
    _show(arr, name, _print_panel, ask_compiler=True)


def simple_array_info(arr: Any, name: str | None = None) -> None:
    """Like `sharding_info`, but it prints at once and adds nothing to a traced program."""
    _show(arr, name, _print_panel, ask_compiler=False)


def sharding_vis(arr: Any, name: str | None = None, **drawing_options: Any) -> None:
    """Print a grid of which device holds what, for any number of sharded dimensions.

    The grid sizes itself, so the `drawing_options` of `jax.debug.visualize_sharding` are accepted and unused.
    """
    _show(arr, name, _print_picture, ask_compiler=True)


def label_array(arr: Any, name: str | None) -> None:
    """Name an array in `print_array_stats`, in place of its variable's name. The array is neither changed nor kept."""
    if name and config.assign_labels_to_arrays and array_facts.kind_of(arr) == "jax":
        stored = internals.storage(arr)
        key = id(stored)
        _labels[key] = weakref.ref(stored, lambda _: _labels.pop(key, None)), name


def print_array_stats(hide_small_arrays: bool = False) -> None:
    """Print the live JAX arrays, largest first, with scalars grouped and the total on each device."""
    caller = sys._getframe(1)
    arrays, devices = array_facts.Census().take(array_facts.scopes(frames.stack_from(caller), caller.f_globals))
    rows = []
    for array, facts in arrays:
        if facts["kind"] == "jax" and not facts["deleted"]:
            label = _labels.get(id(internals.storage(array)))
            rows.append(array_row(facts, label[1] if label else facts["names"][0].path if facts["names"] else None))
    table = Table("name", "type", "size", "per device", "replicas", "allocated at", title="live JAX arrays")
    groups = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: -(row["bytes_per_device"] or 0)):
        if hide_small_arrays and (row["size_bytes"] or 0) < SMALL_BYTES:
            groups["small arrays"].append(row)
        elif not row["shape"]:
            groups[f"{row['dtype']} scalars"].append(row)
        else:
            where = row.get("location")
            at = f"{os.path.basename(where['file'])}:{where['line']}" if where else ""
            table.add_row(*map(Text, (row["name"] or "", row["type"], *_sizes([row]), str(row["replicas"]), at)))
    table.add_section()
    for what, members in groups.items():
        table.add_row(Text(f"{len(members)} {what}"), "", *_sizes(members))
    table.add_section()
    alike = collections.defaultdict(list)
    for device in devices:
        alike[device["live_bytes"]].append(device["device"])
    for size, names in sorted(alike.items(), reverse=True):
        others = f" and {len(names) - 1} more" if names[1:] else ""
        table.add_row(f"total on {names[0]}{others}", "", "", show_bytes(size))
    for column in table.columns:
        column.overflow = "fold"
    Console().print(table)


def _sizes(rows: list[ArrayInfo]) -> tuple[str, str]:
    whole, part = sum(row["size_bytes"] or 0 for row in rows), sum(row["bytes_per_device"] or 0 for row in rows)
    return show_bytes(whole), show_bytes(part)


def pretty_memory_stats(device: Any = None, override: Mapping[str, int] | None = None) -> None:
    """Print a device's allocator statistics (the first local device's by default), or those in `override`."""
    if device is None:
        import jax

        device = jax.local_devices()[0]
    name, stats = array_facts.device_name(device), internals.allocator(device) if override is None else override
    if not stats:
        census = array_facts.Census()
        held = sum(total["live_bytes"] for total in census.take([])[1] if total["device"] == name)
        text = f"This backend keeps no allocator statistics.\nLive arrays hold {show_bytes(held)}."
        Console().print(Panel(text, title=f"memory of {name}", expand=False))
        return
    table = Table("name", "size", "raw", title=f"memory of {name}")
    for key, number in stats.items():
        table.add_row(Text(key), "" if key.startswith("num_") else show_bytes(number), str(number))
    Console().print(table)


def _arrays_in(value: Any, name: str | None) -> list[tuple[str | None, Any]]:
    if array_facts.kind_of(value):
        return [(name, value)]
    found = array_facts.find_arrays([(None, {"value": value})]).values()
    return [((name or "") + known.path.removeprefix("value"), array) for array, names in found for known in names]


def _show(value: Any, name: str | None, show: Callable[[str | None, Facts], None], ask_compiler: bool) -> None:
    arrays = _arrays_in(value, name)
    if not arrays:
        _panel(name, f"type: {type(value).__name__}\nvalue: {repr(value)[:200]}")
    for path, array in arrays:
        label_array(array, path if name else None)
        facts = array_facts.describe(array, value=True)
        if facts["kind"] == "tracer" and facts["placement"] is None:
            facts["no_sharding"] = "the compiler has not chosen yet"
            if ask_compiler:
                facts["no_sharding"] = array_facts.ask_compiler(array, _when_chosen(show, path, facts))
                if facts["no_sharding"] is None:
                    continue
        show(path, facts)


def _when_chosen(
    show: Callable[[str | None, Facts], None], name: str | None, facts: Facts
) -> Callable[[Placement], None]:
    return lambda place: show(name, {**facts, "placement": place, "chosen_by_compiler": True})


def _panel(title: str | None, text: str) -> None:
    Console().print(Panel(Text(text), title=Text(title) if title else None, expand=False))


def _print_picture(name: str | None, facts: Facts) -> None:
    row = array_row(facts, name, picture=True)
    if "picture" not in row:
        _print_panel(name, facts)
        return
    lines = [f"{name}: {row['type']}" if name else row["type"], *row["picture"]]
    Console().print(Text("\n".join(lines)), soft_wrap=True)


def _print_panel(name: str | None, facts: Facts) -> None:
    row = array_row(facts, name)
    sharding = row["sharding"]
    kinds = {"numpy": "NumPy array", "tracer": "traced value", "abstract": "ShapeDtypeStruct"}
    marks = {
        kinds.get(row["kind"]): True,
        "weakly typed": row.get("weak_type"),
        "deleted": row.get("deleted"),
        "committed": row.get("committed"),
        "uncommitted": row.get("committed") is False,
        "not fully addressable": row.get("addressable") is False,
        "one device's block in shard_map": "varying" in facts,
    }
    lines = [f"shape: {tuple(row['shape'])}", f"dtype: {row['dtype']}"]
    lines += [f"value: {row['value']}"] if "value" in row else []
    lines += [f"size: {show_bytes(row['size_bytes'])}"] if row["size_bytes"] is not None else []
    lines.append(", ".join(mark for mark, applies in marks.items() if mark and applies))
    if sharding:
        lines += _sharding_lines(row)
    elif facts.get("no_sharding"):
        lines.append(f"sharding unknown: {facts['no_sharding']}")
    _panel(name, "\n".join(filter(None, lines)))


def _sharding_lines(row: ArrayInfo) -> list[str]:
    sharding = row["sharding"]
    assert sharding is not None
    lines = [sharding["kind"]]
    if sharding["mesh"] and sharding["spec"] is not None:
        entries = (repr(tuple(entry) if isinstance(entry, list) else entry) for entry in sharding["spec"])
        kinds = sharding["axis_types"] or {}
        lines[0] += f": P({', '.join(entries)})"
        lines.append("mesh: " + ", ".join(f"{axis}={size} ({kinds[axis]})" for axis, size in sharding["mesh"].items()))
    lines[0] += " (chosen by the compiler)" if sharding.get("chosen_by_compiler") else ""
    lines += [f"partial sums over: {', '.join(sharding['unreduced'])}"] if "unreduced" in sharding else []
    lines += [f"varies over: {', '.join(sharding['varying']) or 'no axis'}"] if "varying" in sharding else []
    lines += [f"memory kind: {sharding['memory_kind']}"] if sharding["memory_kind"] else []
    if row["bytes_per_device"] is not None:
        copies = f", replicas: {row['replicas']}" if row["replicas"] else ""
        lines.append(f"per device: {show_bytes(row['bytes_per_device'])}{copies}")
    for shard in row.get("shards", [])[:1]:
        first = shard["devices"][0] if isinstance(shard["devices"][0], str) else f"device {shard['devices'][0]}"
        split = [
            f"axis {axis} is sharded: {first} holds {start}:{stop} of {size}"
            for axis, ((start, stop), size) in enumerate(zip(shard["index"], row["shape"], strict=True))
            if stop - start != size
        ]
        lines += split or [f"not sharded: {first} holds all of it"]
    return lines
