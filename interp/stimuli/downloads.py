"""The published data sets that we know, and fetching their files, which are checked against their SHA-256."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from interp.errors import InputError

GITHUB = "https://raw.githubusercontent.com"


@dataclass(frozen=True)
class Release:
    """Files of one commit of a GitHub repository, with their credit and licence."""

    name: str
    credit: str
    licence: str
    repository: str
    commit: str
    # By its path in the cache, each file's path in the repository and its SHA-256.
    files: Mapping[str, tuple[str, str]]


PARTICLES = Release(
    "particles",
    "Sheffield, Chen, Zhang, Warstadt, Li and Misra (2026), from DailyDialog",
    "CC BY-NC-SA 4.0",
    "JiahuiKChen/Not_Just_an_Evaluation",
    "9a397900433e025c49381488e92fdbf3c3b0d3dd",
    {
        "particles/dailydialog_sense_subset.tsv": (
            "data/dailydialog_sense_subset.tsv",
            "60bf8b9237338efaefffd79e0888d094281a8d0d7732f7fe133175969f4918a7",
        )
    },
)
PARTICLE_RATINGS = replace(
    PARTICLES,
    name="particle_ratings",
    credit="Sheffield, Chen, Zhang, Warstadt, Li and Misra (2026) and their nine raters",
    licence="GPL-3.0",
    files={
        "particles/human_annotations.csv": (
            "data/human_annotations.csv",
            "71d717a5fc57eaa9cb71e3f643ba0de14c2f2e0db150583d40c4b1d703d37222",
        )
    },
)
POLYSEMY = Release(
    "polysemy",
    "Haber and Poesio (2021) and their crowd workers",
    "MIT",
    "dali-ambiguity/Patterns-of-Lexical-Ambiguity",
    "1327a6d5e7935adc7fec6377f013f32ad049d669",
    {
        "polysemy/similarity_samples.json": (
            "similarity_samples.json",
            "42480d9fac9233cbac850d9ce9c2047fa6e0c61f3b69d17037ac9c8b19f20178",
        ),
        "polysemy/similarity_judgements.json": (
            "similarity_judgements.json",
            "a5077fabe3909dc041014fe154bf8a85204d50b5b87c3cc3500734eab18aa233",
        ),
    },
)
BLIMP = Release(
    "blimp",
    "Warstadt et al. (2020)",
    "CC BY 4.0",
    "alexwarstadt/blimp",
    "3e56b06fcabca9b30822fc66435fca6b1aa40bb1",
    {
        "blimp/anaphor_gender_agreement.jsonl": (
            "data/anaphor_gender_agreement.jsonl",
            "fd7d6e47196fa1310a251d3aa88ae9a62bb64d3cec35fc02617229d5799767e1",
        ),
        "blimp/regular_plural_subject_verb_agreement_1.jsonl": (
            "data/regular_plural_subject_verb_agreement_1.jsonl",
            "1a18d94062c8e792c0a200a3b00dff0e051a92bb084c05e9b5e5c73bee32a620",
        ),
    },
)
DAILYDIALOG = Release(
    "dailydialog",
    "Li et al. (2017), as shared by XDailyDialog",
    "CC BY-NC-SA 4.0",
    "liuzeming01/XDailyDialog",
    "6e7ecf54c9f169215b4b8c18995c7aac74117127",
    {
        "dailydialog/dialogues_text_1k.txt": (
            "data/1k_part_data/dialogues_text_En.txt",
            "5ded32880c0c80e77bbe8dfc7d24ed0d6be1055335276791331406f2403504be",
        )
    },
)


def fetch(release: Release, file: str) -> Path:
    """Give the file's path in `INTERP_DATA_DIR`, or else in the user's cache, after downloading it if need be."""
    import pooch

    remote, sha256 = release.files[file]
    url = f"{GITHUB}/{release.repository}/{release.commit}/{remote}"
    path = Path(os.environ.get("INTERP_DATA_DIR") or pooch.os_cache("interp")).expanduser() / file
    if path.is_file():
        if pooch.file_hash(str(path)) != sha256:
            raise InputError(f"{path} is not the published file: its SHA-256 differs. Remove it to fetch it anew.")
        return path
    sys.stderr.write(f"Fetching {release.name}, by {release.credit}. Licence: {release.licence}.\n")
    try:
        pooch.retrieve(url, sha256, fname=path.name, path=path.parent)
    except ValueError:
        raise InputError(f"{url} is not the published file: its SHA-256 differs. It was not kept.") from None
    except OSError as error:
        raise InputError(
            f"Could not download {url} to {path} ({type(error).__name__}). Put the file there yourself, "
            f"or set INTERP_DATA_DIR to a folder that holds {file}."
        ) from error
    return path
