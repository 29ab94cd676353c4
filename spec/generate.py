"""The generator of the JSON Schema and the conformance files: `python -m spec.generate`."""

import json
import shutil
from pathlib import Path

import msgspec

from ckptfmt._native import schema
from spec.cases import invalid, invalid_folders, notation, valid, valid_folders

FOLDER = Path(__file__).parent
_WIDTH = 100


def files() -> dict[str, bytes]:
    """Return every generated file, by its path in this folder."""
    contents, index = {}, {"valid": {}, "invalid": {}}

    def add(kind, name, case, expected):
        is_folder = isinstance(case, dict)
        path = f"{kind}/{name}" + ("/" if is_folder else ".ckptfmt")
        index[kind][path] = expected
        if is_folder:
            contents.update({path + file: data for file, data in case.items()})
        else:
            contents[path] = case

    for name, (case, checkpoint) in (valid.cases() | valid_folders.cases()).items():
        add("valid", name, case, notation.describe(checkpoint))
    for name, case in [*invalid.cases().items(), *invalid_folders.cases().items()]:
        add("invalid", name, case, name.partition(".")[0])
    contents["index.json"] = f"{_layout(index)}\n".encode()
    return {
        "manifest.schema.json": f"{_layout(_json_schema())}\n".encode(),
        **{f"conformance/{path}": data for path, data in contents.items()},
    }


def _json_schema():
    generated = msgspec.json.schema(schema.Manifest)
    node = generated["$defs"]["ListNode"]["properties"]["items"]["items"]
    # msgspec spells the union of all nodes out at each use.
    text = json.dumps(generated).replace(json.dumps(node)[1:-1], '"$ref": "#/$defs/Node"')
    document = {"$schema": "https://json-schema.org/draft/2020-12/schema", **json.loads(text)}
    document["$defs"]["Node"] = node
    return document


def _layout(value, indent="", label=""):
    """Return JSON with each value on one line, where it fits or is mere arrays."""
    line = indent + label + json.dumps(value)
    if len(line) < _WIDTH or not _has_members(value):
        return line
    if isinstance(value, dict):
        brackets, items = "{}", [(item, f"{json.dumps(key)}: ") for key, item in value.items()]
    else:
        brackets, items = "[]", [(item, "") for item in value]
    body = ",\n".join(_layout(item, indent + "  ", label) for item, label in items)
    return f"{indent}{label}{brackets[0]}\n{body}\n{indent}{brackets[1]}"


def _has_members(value):
    return any(map(_has_members, value)) if isinstance(value, list) else isinstance(value, dict)


def main() -> None:
    generated = files()
    for kind in ("valid", "invalid"):
        shutil.rmtree(FOLDER / "conformance" / kind, ignore_errors=True)
    for name, data in generated.items():
        (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        (FOLDER / name).write_bytes(data)


if __name__ == "__main__":
    main()
