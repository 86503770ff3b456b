import pytest

from tests.support import SHARED
from tests.support.skills import Project


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    return Project(tmp_path / "project", monkeypatch, capsys)


@pytest.fixture(scope="session")
def samples():
    """Real SKILL.md files, from public repositories."""
    if not (found := sorted((SHARED / "data" / "skills").rglob("SKILL.md"))):
        pytest.skip("The public skill samples are not here.")
    return found
