"""Migrations of the catalog from each released format to the next. None rewrites an array."""

import json
import sqlite3
from collections.abc import Callable
from typing import Any

from cbirfw.methods import Method
from cbirfw.methods.syntax import qualify_format_1_names

_FORMAT_1_BOX_DESCRIPTOR = 'corners/1{"fit_on":null}'
_FORMAT_1_DEEP_PRESET = (
    "whole | vit + classic | favour(0.6) | pca(384) | unit | smooth(share=0.2) | unit | quantise;"
    " whole + five + grid(3) + grid(6) | vit | pca(96) | unit | quantise | kernel"
)
_FORMAT_1_PRESETS = ("classic", _FORMAT_1_DEEP_PRESET, "text", "hsiao", "tian")
"""A preset that has changed since format 1 is given by its method text."""


def _migrate_format_1(database: sqlite3.Connection) -> None:
    database.execute("ALTER TABLE segments RENAME TO shards")
    for table_id, text in database.execute("SELECT * FROM tables").fetchall():
        record = _migrate_table_record(json.loads(text))
        database.execute("REPLACE INTO tables VALUES (?, ?)", [table_id, json.dumps(record)])
    for (text,) in database.execute("SELECT json FROM notes WHERE name = 'manifest'").fetchall():
        manifest = json.loads(text)
        views = {
            qualify_format_1_names(name.removesuffix(" | corners")): _migrate_view_record(view)
            for name, view in manifest["views"].items()
        }
        # Format 1 did not record the added methods. Presets can be inferred from their views.
        presets = {
            method.get_stored_text(): list(map(str, method.views))
            for method in map(Method.parse_stored, _FORMAT_1_PRESETS)
        }
        methods = {name: required for name, required in presets.items() if views.keys() >= set(required)}
        manifest |= {"method": qualify_format_1_names(manifest["method"]), "views": views, "methods": methods}
        database.execute("REPLACE INTO notes VALUES ('manifest', ?)", [json.dumps(manifest)])
    for (text,) in database.execute("SELECT json FROM notes WHERE name = 'method'").fetchall():
        method_text = qualify_format_1_names(json.loads(text))
        database.execute("REPLACE INTO notes VALUES ('method', ?)", [json.dumps(method_text)])


def _migrate_table_record(record: dict[str, Any]) -> dict[str, Any]:
    record["fitted"] = record.pop("state")
    record["descriptor"] = record["descriptor"].removeprefix(_FORMAT_1_BOX_DESCRIPTOR)
    return record | {key: qualify_format_1_names(record[key]) for key in ("layout", "descriptor")}


def _migrate_view_record(record: dict[str, Any]) -> dict[str, Any]:
    record["fitted"] = record.pop("states")
    identity = qualify_format_1_names(record["identity"].removesuffix(f" {_FORMAT_1_BOX_DESCRIPTOR}"))
    return record | {"identity": identity, "tables": list(map(_migrate_table_record, record["tables"]))}


MIGRATIONS: dict[int, Callable[[sqlite3.Connection], None]] = {1: _migrate_format_1}
"""Migration functions by source format version."""
