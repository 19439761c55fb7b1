import re

from tests.support import ROOT

PRIVATE = re.compile(r"\btorch(\.\w+)*\.(_(?!_)|experimental)|^from torch\S* import .*\b_[a-z]", re.MULTILINE)


def test_torchs_private_names_are_in_one_place():
    users = {
        path.parent.name for path in (ROOT / "equi_export").rglob("*.py") if PRIVATE.search(path.read_text("utf-8"))
    }
    assert users == {"torch_private"}
