"""DuckDB's types and columns for a record, derived from the structs in formats/record.py."""

import msgspec
from msgspec import inspect

from vllm_probe.formats.record import MAX_SUM, Metadata, Region

_SQL_TYPES: dict[type[inspect.Type], str] = {
    inspect.BoolType: "BOOLEAN",
    inspect.IntType: "BIGINT",
    inspect.FloatType: "DOUBLE",
    inspect.StrType: "VARCHAR",
}


def field_types(struct: type[msgspec.Struct]) -> dict[str, str]:
    """The SQL type that each field is parsed as. A value that does not fit it reads as NULL."""
    fields = msgspec.structs.fields(struct)
    return {field.name: _sql_type(field.name, inspect.type_info(field.type)) for field in fields}


def _sql_type(name: str, info: inspect.Type) -> str:
    if isinstance(info, inspect.UnionType):
        (info,) = (each for each in info.types if not isinstance(each, inspect.NoneType))
    if isinstance(info, inspect.VarTupleType):
        return _sql_type(name, info.item_type) + "[]"
    if isinstance(info, inspect.TupleType):
        return _sql_type(name, info.item_types[0]) + "[]"
    if isinstance(info, inspect.DictType):
        return f"MAP(VARCHAR, {_sql_type(name, info.value_type)})"
    if isinstance(info, inspect.IntType) and info.ge is not None and info.ge >= 0:
        # 32 bits of microseconds are only 71 minutes.
        return "UBIGINT" if name.endswith("_us") or info.le == MAX_SUM else "UINTEGER"
    return _SQL_TYPES[type(info)]


def struct_type(types: dict[str, str]) -> str:
    return "STRUCT(" + ", ".join(f'"{name}" {sql_type}' for name, sql_type in types.items()) + ")"


def _column(name: str, sql_type: str) -> tuple[str, str]:
    value = f'm."{name}"'
    if sql_type == "UBIGINT" and name.endswith("_us"):
        return name.removesuffix(
            "_us"
        ) + "_ms", f"CASE WHEN {value} <= 1e15 THEN {value} / 1000 END"
    if name.endswith("_us"):
        # A clock's reading. The limit keeps sums of two from overflowing.
        return name, f"CASE WHEN {value} BETWEEN 0 AND 1e17 THEN {value} END"
    return name, value


METADATA_TYPES = field_types(Metadata)
REGION_TYPES = field_types(Region)
# Each metadata column, and the SQL that takes it from the parsed struct `m`. A field keeps its
# name, except that a duration in microseconds becomes one in ms: `gc_us` is `gc_ms`.
METADATA_COLUMNS = dict(_column(name, sql_type) for name, sql_type in METADATA_TYPES.items())
