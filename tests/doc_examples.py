"""Runs the examples of a Markdown page."""

import re
from pathlib import Path

_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_examples(path):
    """Run the page's ```python blocks from top to bottom in one namespace, and return how many there were."""
    text, namespace = Path(path).read_text(encoding="utf-8"), {"__name__": "__main__"}
    blocks = list(_BLOCK.finditer(text))
    for block in blocks:
        lines_above = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback shows the page's line
        exec(compile(lines_above + block[1], str(path), "exec"), namespace)
    return len(blocks)
