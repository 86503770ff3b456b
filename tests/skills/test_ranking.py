"""The ranker, and the index under it."""

import json
import re
import sqlite3
import statistics
from contextlib import closing

import pytest

from skillpurse.folders import cache_folder
from skillpurse.skills.document import read_document
from skillpurse.skills.index import Text, open_index
from skillpurse.skills.ranking import Ranker
from skillpurse.skills.words import count_words, query_terms
from tests.support.skills import skill_text


def index_of(texts, path=None):
    return open_index(path, {key: lambda text=text: text for key, text in texts.items()})


def scores(index, keys, task):
    return dict(zip(keys, Ranker(index, task).scores(list(keys)), strict=True))


def top_five(scored):
    return set(sorted(scored, key=scored.get, reverse=True)[:5])


def fts5_scores(database, keys, task):
    """The method as SQLite does it: porter BM25 on the head and on the whole file, standardised and summed."""
    words = [word for word in count_words(task) if query_terms(word)]
    totals = dict.fromkeys(keys, 0.0)
    for table in ("head", "whole"):
        query = f"SELECT key, -bm25({table}) FROM {table} WHERE {table} MATCH ?"
        raw = dict.fromkeys(keys, 0.0) | dict(database.execute(query, [" OR ".join(f'"{word}"' for word in words)]))
        mean, deviation = statistics.fmean(raw.values()), statistics.pstdev(raw.values())
        totals = {key: total + (raw[key] - mean) / deviation for key, total in totals.items()}
    return totals


def test_the_top_five_are_those_of_fts5_on_the_public_samples(samples):
    texts, tasks = {}, []
    for path in samples:
        document = read_document({"SKILL.md": path.read_bytes()}, path.parent.name)
        texts[str(path)] = Text(f"{document.name} {document.description}", path.read_text("utf-8-sig"))
        tasks.append(re.sub(r"[^A-Za-z]+", " ", document.body[len(document.body) // 2 :][:300]))
    index, shared = index_of(texts), []
    with closing(sqlite3.connect(":memory:")) as database:
        for at, table in enumerate(("head", "whole")):
            database.execute(f"CREATE VIRTUAL TABLE {table} USING fts5(key UNINDEXED, text, tokenize=porter)")
            database.executemany(f"INSERT INTO {table} VALUES (?, ?)", [(k, text[at]) for k, text in texts.items()])
        for task in [task for task in tasks[::5] if len(task) > 150]:
            shared.append(len(top_five(scores(index, texts, task)) & top_five(fts5_scores(database, texts, task))))
    assert len(shared) > 20 and statistics.fmean(shared) > 4.5


TEXTS = {
    "mail": Text("mail Sends replies", "Sends replies to customers"),
    "pdf": Text("pdf Extracts tables", "Extracts tables from invoices"),
    "cv": Text("résumé 简历写作", "résumé 简历写作指南"),
}


@pytest.mark.parametrize(
    ("task", "best"),
    [
        ("extracting a table", "pdf"),
        ("invoice.pdf", "pdf"),
        ("CUSTOMER", "mail"),
        ("resume", "cv"),
        ("帮我写简历", "cv"),
    ],
)
def test_words_match_across_endings_case_accents_and_scripts(task, best):
    scored = scores(index_of(TEXTS), TEXTS, task)
    assert [key for key in scored if scored[key]] == [best]


def test_a_repeated_word_counts_once():
    index = index_of(TEXTS)
    assert scores(index, TEXTS, "reply replies " * 500 + "tables") == scores(index, TEXTS, "reply tables")


def test_an_index_that_grew_scores_as_a_fresh_one_and_other_texts_have_no_influence(tmp_path):
    index_of({"gone": Text("tables " * 300, "replies"), "pdf": TEXTS["pdf"]}, tmp_path / "index")
    grown, task = index_of(TEXTS, tmp_path / "index"), "reply with the tables"
    assert "gone" in grown.numbers
    assert scores(grown, TEXTS, task) == pytest.approx(scores(index_of(TEXTS), TEXTS, task))


def test_an_edit_reaches_the_ranking_at_once(project):
    project.skill("one", "About otters.")
    project.skill("two", "About robins.")
    assert project.select("otters", "--no-pins")["skills"][0]["name"] == "one"
    project.skill("one", "About robins.")
    project.skill("two", "About otters.")
    assert project.select("otters", "--no-pins")["skills"][0]["name"] == "two"


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data.replace(b"otter", b"robin")],
    ids=["empty", "cut", "altered"],
)
def test_a_damaged_index_is_rebuilt(project, damage):
    project.skill("one", "About otters.")
    project.lock()
    before = project.select("otters")
    (index,) = cache_folder().rglob("*.index")
    whole = index.read_bytes()
    for path in (index, index.with_suffix(".records")):
        path.write_bytes(damage(path.read_bytes()))
    assert project.select("otters") == before
    assert index.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_no_error(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.write("a-file", "")))
    project.skill("one", "About otters.")
    project.lock()
    assert project.select("otters")["verdict"] == "scoped_and_trusted"


def test_processes_use_and_refresh_one_index_at_once(home):
    selecting = []
    for number in range(6):
        draft = home.write(f"drafts/s{number}/SKILL.md", skill_text(f"s{number}", f"About topic{number}."))
        (home.work / ".agents/skills").mkdir(parents=True, exist_ok=True)
        draft.parent.rename(home.work / f".agents/skills/s{number}")
        selecting.append(home.start("skills", "select", f"topic{number}", "--no-pins", "--json"))
    for number, process in enumerate(selecting):
        out, err = process.communicate()
        assert (process.returncode, err) == (0, "")
        assert [row["name"] for row in json.loads(out)["skills"] if row["match"]] == [f"s{number}"]
