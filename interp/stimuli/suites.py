"""SyntaxGym's JSON, as the rows of a long table."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from interp.errors import InputError, warn
from interp.stimuli import formats

# Of the suites' first format, which has relations in place of formulas.
_RELATIONS = {"lessthan": "<", "greaterthan": ">", "equals": "="}


def suite_in(path: Path, encoding: str) -> Mapping[str, Any] | None:
    if path.suffix.lower() != ".json":
        return None
    values = [value for _, value in formats.json_values(path.name, formats.read_text(path, encoding))]
    return values[0] if len(values) == 1 and is_suite(values[0]) else None


def is_suite(value: object) -> bool:
    items = value.get("items") if isinstance(value, Mapping) else None
    return isinstance(items, list) and any(isinstance(item, Mapping) and "conditions" in item for item in items)


def rows_and_formulas(suite: Mapping[str, Any], name: str) -> tuple[list[dict[str, Any]], tuple[str, ...]]:
    place = "its heading"
    try:
        meta, names = suite.get("meta") or {}, {str(k): own for k, own in (suite.get("region_meta") or {}).items()}
        formulas = tuple(map(_formula, suite.get("predictions") or ()))
        rows = []
        for count, item in enumerate(suite["items"], 1):
            place = f"the item in place {count}"
            for condition in item["conditions"]:
                labels = {
                    "suite": meta.get("name") or Path(name).stem,
                    "item": item["item_number"],
                    "condition": condition["condition_name"],
                }
                if not condition["regions"]:
                    raise KeyError("regions")
                for region in condition["regions"]:
                    number = str(region["region_number"])
                    rows.append(
                        labels
                        | {"region": names.get(number, number), "region_number": number, "text": region["content"]}
                    )
            if not item["conditions"]:
                raise KeyError("conditions")
    except KeyError as error:
        raise InputError(f"{name} looks like a SyntaxGym suite, but {place} has no {error}.") from None
    except (TypeError, AttributeError):
        raise InputError(f"{name} looks like a SyntaxGym suite, but {place} is not laid out as in one.") from None
    if formulas and meta.get("metric", "sum") not in ("sum", ["sum"]):
        warn(
            f'{name}: its predictions are for the metric "{meta["metric"]}" and ours is the sum, so they are not read.'
        )
        return rows, ()
    return rows, formulas


def _formula(prediction: Any) -> str:
    if isinstance(prediction, str) or "formula" in prediction:
        return prediction if isinstance(prediction, str) else str(prediction["formula"])
    left, right = (f"({prediction['region_number']};%{prediction[side]}%)" for side in ("l_operand", "r_operand"))
    return f"{left} {_RELATIONS[prediction['relation']]} {right}"
