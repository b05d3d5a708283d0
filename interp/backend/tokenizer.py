"""Text to tokens, with the characters that each token covers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from interp.backend.chat import ChatTemplate
from interp.backend.encoder import Encoder
from interp.backend.network import Network
from interp.errors import InputError, warn
from interp.stimuli.items import Range
from interp.stimuli.joins import UNSPACED

# Texts after which another can be tokenised as if it started no word. The first that no token straddles is used.
ANCHORS = ("\n", ".", "a")


@dataclass(frozen=True)
class Encoded:
    """A BOS covers no character. Where it was typed, the text proper begins after it, at `start`.

    For a masked model, `words` numbers the word that each token is of.
    """

    string: str
    ids: tuple[int, ...]
    offsets: tuple[Range, ...]
    start: int = 0
    words: tuple[int, ...] = ()

    def covering(self, *ranges: Range) -> tuple[int, ...]:
        """The positions of the tokens that overlap any of these character ranges."""
        return tuple(
            position
            for position, (start, end) in enumerate(self.offsets)
            if any(start < last and end > first and last > first for first, last in ranges)
        )


class Tokenizer:
    def __init__(self, network: Network, chat: bool | None, bos: bool | str | None) -> None:
        self._hf = hf = network.tokenizer
        self._tells_words = not network.is_causal
        # The id of the mask, which only a masked model has.
        self.mask: int | None = network.mask if isinstance(network, Encoder) else None
        if isinstance(network, Encoder):
            if chat or bos not in (None, True, opening := hf.convert_ids_to_tokens(network.opening[0])):
                raise InputError(
                    "A masked model reads each text between its own special tokens. Leave bos and chat out."
                )
            chat, bos = False, opening
        if hf is None or not getattr(hf, "is_fast", False):
            raise InputError("The model needs a fast tokenizer, which tells what characters each token covers.")
        # TransformerLens lends the end token to a tokenizer that defines no BOS.
        defines_bos = hf.bos_token is not None and (
            hf.bos_token != hf.eos_token or hf.init_kwargs.get("bos_token") is not None
        )
        if bos and not isinstance(bos, str) and not defines_bos:
            raise InputError("bos=True, but this tokenizer defines no BOS token. Leave bos out, or name a token.")
        if chat and not hf.chat_template:
            raise InputError("chat=True, but this tokenizer has no chat template. Leave chat out.")
        self.chat = bool(hf.chat_template if chat is None else chat)
        self.defines_bos: bool = defines_bos
        self.template = ChatTemplate(hf, defines_bos)
        self._vocabulary: int = len(network.embedding.weight)  # type: ignore[arg-type]
        self._ends = getattr(getattr(network.model, "generation_config", None), "eos_token_id", None)
        # As `load` would take it again.
        self.bos: bool | str = bos if isinstance(bos, str) else bool(defines_bos if bos is None else bos)
        self.bos_token: str | None = bos if isinstance(bos, str) else hf.bos_token if self.bos else None
        self._bos_id = None if self.bos_token is None else self._id_of_bos(self.bos_token)
        self._bos_chosen = bos is not None
        self._reminded = False

    @property
    def mask_token(self) -> str:
        return self._hf.mask_token

    @property
    def unknown(self) -> int | None:
        """The id that stands for characters which the tokenizer has no token for."""
        return self._hf.unk_token_id

    def _id_of_bos(self, token: str) -> int:
        ids = self._hf.encode(token, add_special_tokens=False)
        if len(ids) != 1 or self.decode(ids).strip(" ") != token.strip(" "):
            raise InputError(
                f"bos={token!r} is not one token of this tokenizer. Name one, such as {self._hf.eos_token!r}."
            )
        if ids[0] >= self._vocabulary:
            raise InputError(f"The BOS {self._beyond(ids[0])} Load with bos=False, or name another token.")
        return ids[0]

    def _beyond(self, token: int) -> str:
        return f"{self.decode([token])!r} has the id {token:,}, but the model embeds only {self._vocabulary:,} tokens."

    def new_call(self) -> None:
        """A doubtful BOS is warned of once a call."""
        self._reminded = False

    def encode(self, string: str, *, templated: bool = False) -> Encoded:
        try:
            found = self._hf(string, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        except TypeError as error:
            raise InputError(f"{string!r} is not valid Unicode text.") from error
        ids, offsets = tuple(found["input_ids"]), tuple(found["offset_mapping"])
        if max(ids, default=0) >= self._vocabulary:
            raise InputError(f"the token {self._beyond(max(ids))} Is this the model's own tokenizer?")
        if templated:
            return Encoded(string, ids, offsets)
        words = _words(string, offsets, found.word_ids()) if self._tells_words else ()
        if ids[:1] == (self._hf.bos_token_id if self._bos_id is None else self._bos_id,):
            return Encoded(string, ids, ((0, 0), *offsets[1:]), offsets[0][1], words)
        if self._bos_id is None:
            return Encoded(string, ids, offsets)
        self._warn_of_chat_marker()
        return Encoded(string, (self._bos_id, *ids), ((0, 0), *offsets), words=(-1, *words) if words else ())

    def from_ids(self, ids: Sequence[int], after: Encoded | None = None) -> Encoded:
        """Ids as they are, with the text that they spell; or, `after` a text, that text and then they."""
        if max(ids) >= self._vocabulary:
            raise InputError(f"there is no token {max(ids):,}: the model's ids go up to {self._vocabulary - 1:,}.")
        after = after or Encoded("", (), ())
        labels = [self.label(token) or f"<{token}>" for token in ids]
        offsets = pairwise(accumulate(map(len, labels), initial=len(after.string)))
        return Encoded(after.string + "".join(labels), (*after.ids, *ids), (*after.offsets, *offsets), after.start)

    @cached_property
    def ordinary_ids(self) -> list[int]:
        """The ids of all tokens but the special ones."""
        return sorted(set(range(min(len(self._hf), self._vocabulary))) - self.end_markers)

    @cached_property
    def boundaries(self) -> tuple[frozenset[int], ...]:
        """The tokens that end a word; of those, the ones that start with whitespace; and all that do not so start."""
        tokens, head = range(min(len(self._hf), self._vocabulary)), len(self.decode(self._anchor))
        texts = self._hf.backend_tokenizer.decode_batch([[*self._anchor, token] for token in tokens], False)
        spaced = frozenset(token for token, text in zip(tokens, texts, strict=True) if text[head : head + 1].isspace())
        return spaced | {self._hf.eos_token_id} - {None}, spaced, frozenset(range(self._vocabulary)) - spaced

    def word_numbers(self, ids: Sequence[int]) -> list[int]:
        """Numbers the words of ids that came without a text: a token of letters goes on with one that ends in any."""
        labels = ["", *map(self.label, ids)]
        joints = (before[-1:] + label[:1] if before else "" for before, label in pairwise(labels))
        return list(accumulate(int(not joint.isalnum() or bool(UNSPACED.search(joint))) for joint in joints))

    def vocabulary_entries(self, ids: Sequence[int]) -> list[str | None]:
        """What the vocabulary holds at these ids."""
        return self._hf.convert_ids_to_tokens(list(ids))

    def ids_of(self, string: str) -> tuple[int, ...]:
        """A text of our own, with the BOS and with no warning about it."""
        ids = self.encode(string, templated=True).ids
        return ids if self._bos_id is None else (self._bos_id, *ids)

    def _warn_of_chat_marker(self) -> None:
        if self._bos_chosen or self._reminded or not self.template.source:
            return
        self._reminded = True
        if self.template.starts_every_turn_with(str(self.bos_token)):
            warn(
                f"Plain text starts with the BOS {self.bos_token}, which in this model is a chat marker: it opens a "
                "turn. To score as its base model does, load with bos= that model's token; to keep it, with bos=True."
            )

    def lost_characters(self, text: Encoded) -> str:
        """The characters, spaces aside, for which the tokenizer gave no token or only its unknown one."""
        pieces, gaps, reached = [], [], text.start
        for token, (start, end) in zip(text.ids, text.offsets, strict=True):
            if token == self.unknown and text.string[start:end].strip() != self._hf.unk_token:
                pieces.append(text.string[start:end])
            gaps.append((reached, start))
            reached = max(reached, end)
        for start, end in (*gaps, (reached, len(text.string))):
            # An accent that is merged into its letter lies in no token either, but the tokens change without it.
            gap, before = text.string[start:end].strip(), text.string[max(start - 4, 0) : start]
            if gap and self.ids_of(before + gap) == self.ids_of(before):
                pieces.append(gap)
        return "".join("".join(pieces).split())

    def markers_in(self, string: str) -> list[str]:
        """The special tokens that are typed in a text, and that the model would read as such."""
        return [marker for marker in self._markers if marker in string]

    @cached_property
    def _markers(self) -> dict[str, int]:
        return {added.content: token for token, added in self._hf.added_tokens_decoder.items() if added.special}

    def decode(self, ids: Sequence[int]) -> str:
        return self._hf.decode(list(ids), clean_up_tokenization_spaces=False)

    def decode_after(self, ids: Sequence[int]) -> str:
        """What `ids` add to a text. Decoded alone, SentencePiece would drop their leading space."""
        head, whole = self.decode(self._anchor), self.decode([*self._anchor, *ids])
        return whole[len(head) :] if whole.startswith(head) else self.decode(ids)

    def label(self, token: int) -> str:
        return self.decode_after([token])

    def labels(self, text: Encoded, positions: Iterable[int] | None = None) -> list[str]:
        """Of tokens that each hold part of a character, the first shows the character and the others "⋯"."""
        shown = list(accumulate((end for _, end in text.offsets), max, initial=0))
        labels = []
        for position in range(len(text.ids)) if positions is None else positions:
            label, (start, end) = self.label(text.ids[position]), text.offsets[position]
            labels.append((text.string[max(start, shown[position]) : end] or "⋯") if "\ufffd" in label else label)
        return labels

    def continued_apart(self, text: Encoded, string: str) -> Encoded | None:
        """`text` with its own tokens, then `string` as tokens that start no new word. None if it has no such."""
        for anchor in ANCHORS:
            before, whole = (self.encode(own, templated=True) for own in (anchor, anchor + string))
            ids, shift = whole.ids[len(before.ids) :], len(text.string) - len(anchor)
            if ids and self.decode_after(ids) == string:
                offsets = ((start + shift, end + shift) for start, end in whole.offsets[len(before.ids) :])
                return Encoded(text.string + string, text.ids + ids, (*text.offsets, *offsets), text.start)
        return None

    @cached_property
    def _anchor(self) -> tuple[int, ...]:
        return next(filter(None, (self.encode(own, templated=True).ids for own in ANCHORS)), ())

    @cached_property
    def end_markers(self) -> frozenset[int]:
        """Tokens that end a reply: the special ones, and those that the model's generation settings name."""
        ends = self._ends if isinstance(self._ends, list) else [self._ends]
        return frozenset({*ends, *self._markers.values(), *self._hf.all_special_ids} - {None})


def _words(string: str, offsets: Sequence[Range], between_spaces: Sequence[int]) -> tuple[int, ...]:
    """Number each token's word. Where a script has no spaces to go by, each token is a word.

    `between_spaces` are the tokenizer's own numbers, which make one word of a whole Chinese sentence.
    """
    numbers = [0] if offsets else []
    for index in range(1, len(offsets)):
        (earlier, reached), start = offsets[index - 1], offsets[index][0]
        # A lone space, or some of the bytes of a character, is not yet a word.
        is_whole = start >= reached and bool(string[earlier:reached].strip())
        breaks = is_whole and bool(UNSPACED.search(string[reached - 1] + string[start : start + 1]))
        numbers.append(numbers[-1] + (breaks or between_spaces[index] != between_spaces[index - 1]))
    return tuple(numbers)
