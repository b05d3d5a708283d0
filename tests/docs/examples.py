"""Running the examples of a Markdown page or a docstring, and comparing what they print with what is shown.

On a page, the blocks run in order, in one namespace and one empty folder:

- A `python` block is run. So is each line of an `sh` block that starts with `interp `.
- A `text` block that directly follows one of those is its output. `...` stands for anything that is left out.
- A block of any other language is saved as a file, if the text before it ends in that file's name: `pairs.csv`:
- `<!-- not run: the reason -->` before a block skips it.
"""

import contextlib
import io
import math
import re
import shlex
from pathlib import Path
from unittest import mock

from interp import cli

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"(-?\d+\.\d+(?:e[-+]?\d+)?)")


def shows(shown, printed):
    """Whether the printed words are the shown ones. Processors round differently, so a last digit may be off by one."""
    printed_words, start = _words(printed), 0
    stretches = [_words(stretch) for stretch in shown.split("...")]
    for index, stretch in enumerate(stretches):
        last_start = len(printed_words) - len(stretch)
        starts = [at for at in range(start, last_start + 1) if all(map(_is_same, stretch, printed_words[at:]))]
        if index == 0:
            starts = [at for at in starts if at == 0]
        if index == len(stretches) - 1:
            starts = [at for at in starts if at == last_start]
        if not starts:
            return False
        start = starts[0] + len(stretch)
    return True


def _words(text):
    return NUMBER.sub(r" \1 ", text).split()


def _is_same(shown, printed):
    if not (NUMBER.fullmatch(shown) and NUMBER.fullmatch(printed)):
        return shown == printed
    digits, _, exponent = shown.partition("e")
    last_digit = 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
    return math.isclose(float(shown), float(printed), abs_tol=1.01 * last_digit)


def run_page(text):
    """Run the page's examples in the current folder, and count the blocks that were run."""
    namespace, printed, end, count = {"__name__": "__main__"}, None, 0, 0
    for block in BLOCK.finditer(text):
        before, (language, code), end = text[end : block.start()].strip(), block.groups(), block.end()
        output, printed = printed, None
        if re.search(r"<!-- not run: .+ -->$", before):
            continue
        if language == "text" and output is not None and not before:
            assert shows(code, output), f"The page shows\n{code}\nbut its example prints\n{output}"
        elif language in ("python", "sh"):
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                exec(code, namespace) if language == "python" else run_commands(code)
            printed, count = stream.getvalue(), count + 1
        elif file_name := re.search(r"`([\w-]+\.\w+)`:$", before):
            Path(file_name[1]).write_text(code, "utf-8")
    return count


def run_commands(code):
    for line in re.findall(r"^interp .*", code.replace("\\\n", ""), re.MULTILINE):
        with mock.patch("sys.argv", shlex.split(line, comments=True)):
            try:
                cli.main()
            except SystemExit as stop:
                assert stop.code == 0, line
