"""The turns before a dialogue's utterance: who says what, and the system message."""

from collections.abc import Mapping
from itertools import pairwise

from interp.stimuli.pairs import END_OF_TURN, alternating_roles
from interp.stimuli.schema import column_key
from interp.stimuli.tables import Row

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "model", "gpt", "bot", "ai"), "assistant"),
}
NOT_SPEAKERS = ("tool", "function", "ipython")


def read_turns(row: Row) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """The system message, the turns, and their roles unless they are the usual ones."""
    texts, members = row.items("context"), row.members("context")
    if texts is None or members is None:
        members = texts = str(row.cells.get("context", "")).split(END_OF_TURN)
    spoken = [(_role(member), text.strip()) for member, text in zip(members, texts, strict=True) if text.strip()]
    system = row.text("system_message").strip() if row.label("system_message") else ""
    if spoken and spoken[0][0] == "system":
        if system and system != spoken[0][1]:
            raise row.error('"context" starts with a system message, and "system_message" has another. Keep one.')
        system = spoken.pop(0)[1]
    roles, usual = tuple(role for role, _ in spoken), alternating_roles(len(spoken))
    if not set(roles) <= set(ROLES.values()):
        _require_two_in_turn(row, roles, usual)
        roles = usual
    return system, tuple(text for _, text in spoken), () if roles == usual else roles


def _role(member: object) -> str:
    fields = {column_key(str(name)): value for name, value in member.items()} if isinstance(member, Mapping) else {}
    role = str(fields.get("role") or "").strip().casefold()
    return ROLES.get(role, role)


def _require_two_in_turn(row: Row, roles: tuple[str, ...], usual: tuple[str, ...]) -> None:
    """Speakers with names of their own, or with none, can stand for the user and the assistant if they alternate."""
    named = [role for role in roles if role]
    agree = all(role == own for role, own in zip(roles, usual, strict=True) if role in ROLES.values())
    in_turn = len(set(named)) <= 2 and all(not first or first != second for first, second in pairwise(roles))
    if not agree or not in_turn or set(named) & set(NOT_SPEAKERS):
        listed = ", ".join(role or "none" for role in roles)
        raise row.error(f'the roles in "context" are: {listed}. Give each turn one of system, user and assistant.')
