"""What an item is, whatever it is called: its texts."""

import json
from collections.abc import Mapping
from typing import Any

Record = Mapping[str, Any]
# The columns that the model reads.
READ = ("system_message", "context", "clean", "corrupt", "followup", "answer", "foil", "join", "first", "second")


def texts_of(record: Record, names: tuple[str, ...] = READ) -> str:
    word = record.get("word") if "first" in record else None
    return json.dumps([word, *(record.get(name) or record.get(f"{name}_ids") or None for name in names)])


def stimulus_of(record: Record) -> str:
    """What a pair's activations come from, whatever is read after it. A choice made on one has seen the other."""
    return texts_of(record, ("system_message", "context", "clean", "corrupt"))
