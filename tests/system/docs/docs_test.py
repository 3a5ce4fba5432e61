"""Runs the ```python blocks of README.md and docs/*.md.

A page's blocks run from the top, in one namespace and an empty folder. A
fragment that cannot run here is fenced as ```py.
"""

import contextlib
import pathlib
import re
import sys
import textwrap
import types

from absl.testing import parameterized

from tests.helpers import test_util

_ROOT = pathlib.Path(__file__).absolute().parents[3]
_PAGES = [_ROOT / "README.md", *sorted(_ROOT.glob("docs/*.md"))]
_NAMED_PAGES = [(page.stem, page) for page in _PAGES]
_BLOCK = re.compile(r"^( *)```python *\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
_LINK_TO_PAGE = re.compile(r"\]\(([\w./-]+\.md)(?:#[\w-]+)?\)")


class DocsTest(test_util.TestCase):
  def run_page(self, page):
    """Returns the page's namespace after its last block."""
    text = page.read_text(encoding="utf-8")
    blocks = list(_BLOCK.finditer(text))
    self.assertLen(blocks, len(re.findall(r"(?m)^ *```python", text)))
    module = types.ModuleType("page")  # Dataclasses look their module up.
    sys.modules[module.__name__] = module
    with contextlib.chdir(self.create_tempdir()):
      for block in blocks:
        # Blank lines make a traceback's line numbers those of the page.
        padding = "\n" * text.count("\n", 0, block.start(2))
        code = compile(padding + textwrap.dedent(block[2]), page, "exec")
        exec(code, vars(module))
    return vars(module)

  @parameterized.named_parameters(_NAMED_PAGES)
  def test_code_runs(self, page):
    self.run_page(page)

  @parameterized.named_parameters(_NAMED_PAGES)
  def test_linked_pages_exist(self, page):
    for link in _LINK_TO_PAGE.findall(page.read_text(encoding="utf-8")):
      self.assertTrue((page.parent / link).exists(), link)

  def test_the_pages_are_found(self):
    self.assertIn(_ROOT / "docs/layers.md", _PAGES)

  def test_blocks_share_a_namespace_and_can_fail(self):
    text = (
      "```python\na = 1\n```\n```py\nb\n```\n  ```python\n  a += 1\n  ```\n"
    )
    page = pathlib.Path(self.create_tempfile(content=text))
    self.assertEqual(self.run_page(page)["a"], 2)
    page.write_text(text + "```python\n1 / 0\n```\n")
    with self.assertRaises(ZeroDivisionError):
      self.run_page(page)


if __name__ == "__main__":
  test_util.main()
