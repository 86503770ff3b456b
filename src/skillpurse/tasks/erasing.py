"""Erasing a task's text, or a label with its tasks. It finds the rows, and the ledger's rules change them.

An erasure that is interrupted goes on from where it was when it is repeated.
"""

import secrets
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, cast

import msgspec

from skillpurse.errors import Held, Unavailable
from skillpurse.ledger import keys
from skillpurse.ledger.client import Ledger, new_id
from skillpurse.ledger.machine import Refused
from skillpurse.ledger.rows import (
    ACTIONS,
    STEPS,
    Account,
    Confirmation,
    Correction,
    DailySpend,
    Effect,
    Note,
    Operation,
    OutboxItem,
    Refusal,
    Row,
    Run,
    Tally,
    TargetCount,
    TaskName,
    effect_key,
    kind_of,
    label_scope,
    task_scope,
)
from skillpurse.ledger.rules.cycles.rows import Replay, Reservation
from skillpurse.ledger.rules.erasing import EraseRows, EraseTask, FinishErasure, RowToErase
from skillpurse.ledger.rules.keys import OUTSIDE, Key
from skillpurse.ledger.rules.renaming import (
    IN_TASK,
    EraseKey,
    ForgetNames,
    RenameRows,
    RenameTree,
    ReplaceLabel,
    RowToRename,
    SealTask,
    task_in_scope,
)
from skillpurse.ledger.stores.store import Database
from skillpurse.tasks.conversations import remove_conversations
from skillpurse.tasks.pruning import AT_ONCE, apply_and_rest, in_batches
from skillpurse.tasks.queries import send_owed_settlements, task_rows
from skillpurse.tasks.refusals import explain

WAIT_S = 60.0  # for the calls that are in flight under a label
RUNS_WAIT_S = 5.0  # for its runs to hear that their tasks are closed
POLL_S = 0.1


class Erasure(NamedTuple):
    tasks: list[str]  # their IDs from now on
    label: str | None = None  # as it is from now on
    keys_revoked: int = 0
    left_in_files: str | None = None  # what the database may still hold in space that it doesn't use
    keys_left: Sequence[str] = ()  # the IDs of those with a glob that has an erased ID in it, and that other tasks need


def with_descendants(ledger: Ledger, task: str) -> list[Account]:
    """Each after its parent."""
    found = [task_rows(ledger, task).task]
    for parent in found:
        if parent.children:
            found += _accounts(ledger, [child.task for child in ledger.every(TaskName, group=parent.task)])
    return found


def carrying(ledger: Ledger, label: str) -> list[Account]:
    key, _, value = label.partition("=")
    tasks = ledger.every(Account, prefix=task_scope(ledger.tenant, ""))
    return [task for task in tasks if task.task and task.labels.get(key) == value]


def erase_task(ledger: Ledger, task: str, by: str) -> Erasure:
    tasks = with_descendants(ledger, task)
    _erase_text(ledger, tasks, by)
    return Erasure(_ids(tasks), left_in_files=_scrub(ledger))


def erase_label(ledger: Ledger, label: str, by: str, wait_s: float = WAIT_S) -> Erasure:
    """It finds no tasks and no new label if nothing ever had that one."""
    send_owed_settlements(ledger)
    if (value := ledger.apply(ReplaceLabel(label=label, value=_made_up_name()))) is None:
        revoked = _erase_keys(ledger, _bound_keys(_keys(ledger), label, set()), by)
        return Erasure([], None, revoked, _scrub(ledger) if revoked else None)
    new_label = f"{label.partition('=')[0]}={value}"
    tasks = carrying(ledger, label)
    _stop_work(ledger, tasks, wait_s)
    _erase_text(ledger, tasks, by)
    _erase_mentions(ledger, label)
    every_key, erased = _keys(ledger), {*_ids(tasks), *_former_ids(carrying(ledger, new_label))}
    naming = {glob for key in every_key for glob in key.tasks if _names_one_of(glob, erased)}
    unneeded = naming - _matching_others(ledger, naming, erased)
    bound = _bound_keys(every_key, label, unneeded)
    others = [key for key in every_key if key not in bound]
    renamer = _Renamer(ledger, label, bound)
    for tree in _trees(tasks):
        renamer.rename_accounts(tree)
    renamed = carrying(ledger, new_label)
    renamer.rename_history(_former_ids(renamed))
    _erase_keys(ledger, bound, by)
    for key in others:
        if globs := tuple(unneeded.intersection(key.tasks)):
            command = EraseKey(id=key.key, by=by, tenant=ledger.tenant, only_globs=globs)
            apply_and_rest(Ledger(ledger.store, OUTSIDE), command)
    for some in in_batches(_ids(renamed)):
        apply_and_rest(ledger, ForgetNames(tasks=some))
    ledger.apply(ForgetNames(label=label))
    left = [key.key for key in others if (naming - unneeded).intersection(key.tasks)]
    return Erasure(_ids(renamed), new_label, len(bound), _scrub(ledger), left)


def _erase_text(ledger: Ledger, tasks: Sequence[Account], by: str) -> None:
    names = _ids(sorted(tasks, key=lambda task: -len(task.ancestors)))  # a parent's targets include its children's
    for task in names:
        if isinstance(outcome := apply_and_rest(ledger, EraseTask(name=task, id=new_id(), by=by)), Refused):
            raise explain(outcome, ledger, task)
        _erase_journal(ledger, task)
        _erase_rows(ledger, _other_rows_with_text(ledger, task), asker=task)
        remove_conversations(ledger, task)
    _erase_shared_rows(ledger, set(names), {task.agents_task for task in tasks if task.slice_depth})
    for ancestor in {name for task in tasks for name in task.ancestors}.difference(names):
        runs = ledger.every_so_far(Run, group=ancestor, limit=AT_ONCE)
        _erase_rows(ledger, (run for run in runs if _may_tell_of_children(run)), children_only=True)


def _may_tell_of_children(run: Run) -> bool:
    if run.result is None:
        return not run.implicit  # its result is still to come
    could_not_list_them = run.result.get("status") == "unavailable" or run.result.get("held_by") == "denied"
    return could_not_list_them or bool(run.result.get("children"))


def _erase_journal(ledger: Ledger, task: str) -> None:
    """Operations come first, so that a call which settles meanwhile leaves no text in the rows that it writes."""
    for kind in (Operation, Run, Correction, Note):
        for some in in_batches(ledger.every_so_far(kind, group=task, limit=AT_ONCE)):
            _erase_rows(ledger, some)


def _other_rows_with_text(ledger: Ledger, task: str) -> Iterator[Row]:
    for kind in (Refusal, Tally):
        yield from ledger.every(kind, prefix=f"{task}/", limit=AT_ONCE)
    yield from ledger.every_so_far(TargetCount, prefix=f"{task}/")
    days = ledger.every(DailySpend, prefix=f"{task}/", limit=AT_ONCE)
    yield from (day for day in days if any(line.caller_named for line in day.lines))
    for once_only in (Effect, Confirmation):
        yield from ledger.every(once_only, prefix=effect_key(task, ""), limit=AT_ONCE)


def _erase_shared_rows(ledger: Ledger, tasks: set[str], above_slices: set[str]) -> None:
    """Those whose keys don't name their task."""
    for prefix in (effect_key("", "", "tenant"), *(effect_key(task, "") for task in above_slices)):
        _erase_rows(ledger, (one for one in ledger.every(Effect, prefix=prefix, limit=AT_ONCE) if one.task in tasks))
        asked_by: dict[str, list[Confirmation]] = defaultdict(list)
        for row in ledger.every(Confirmation, prefix=prefix, limit=AT_ONCE):
            for asker in tasks.intersection(task for question in row.questions for task in question.tasks):
                asked_by[asker].append(row)
        for asker, asked in asked_by.items():
            _erase_rows(ledger, asked, asker=asker)
    folded, reservations = {task.lower() for task in tasks}, ledger.every_so_far(Reservation, limit=100)
    _erase_rows(ledger, (one for one in reservations if task_in_scope(one.scope) in folded))
    _erase_rows(ledger, (note for note in ledger.every(Note, group="") if _task_in_note(note) in folded))
    due = ledger.every(OutboxItem)
    _erase_rows(ledger, (item for item in due if item.event.task in tasks or item.event.charged_task in tasks))


def _erase_rows(ledger: Ledger, found: Iterable[Row], **how: Any) -> None:
    """Their keys are all read first. Erasing rests between its batches, and an open task may add rows faster."""
    for some in in_batches([_named(row) for row in found]):
        apply_and_rest(ledger, EraseRows(found=some, **how))


def _named(row: Row) -> RowToErase:
    task = sys.intern(row.task) if isinstance(row, Effect) else None  # a long list then has one copy of it
    return RowToErase(cast(Any, kind_of(type(row))), row.key, task)


def _stop_work(ledger: Ledger, tasks: Sequence[Account], wait_s: float) -> None:
    """Close the tasks, and let their calls settle under the IDs that their workers know."""
    for some in in_batches(_ids(tasks)):
        ledger.store.apply([(ledger.tenant, SealTask(name=task)) for task in some])
    began, folded = time.monotonic(), {task.lower() for task in _ids(tasks)}
    busy = _accounts(ledger, _ids(tasks))
    while True:
        waited_s = time.monotonic() - began
        busy = [task for task in busy if _is_calling(task) or (task.running and waited_s < RUNS_WAIT_S)]
        reserved = (task_in_scope(one.scope) for one in ledger.every(Reservation, group="ACTIVE"))
        if (example := busy[0].task if busy else next((task for task in reserved if task in folded), None)) is None:
            break
        if waited_s > max(wait_s, RUNS_WAIT_S if any(task.running for task in busy) else 0):
            raise Held(
                f"Task {example} still has a call in flight. The label's tasks are closed, and not yet erased.",
                "Repeat this command once that call has ended.",
            )
        time.sleep(POLL_S)
        busy = _accounts(ledger, _ids(busy))
    for task in _ids(tasks):
        runs = ledger.every(Run, group=task, limit=100)
        for some in in_batches(run.id for run in runs if run.state != "finished"):
            apply_and_rest(ledger, SealTask(name=task, runs=some))


def _is_calling(task: Account) -> bool:
    return bool(task.budget(STEPS).held or task.budget(ACTIONS).held)


class _Renamer:
    """Each command gets only the names that its own rows have, however many tasks and keys the label has."""

    def __init__(self, ledger: Ledger, label: str, bound: Iterable[Key]) -> None:
        self._ledger, self._label = ledger, label
        self._keys = {text: key for key in bound if key.name for text in (key.name[:200], key.title)}

    def rename_accounts(self, tree: Sequence[Account]) -> None:
        new_ids = {task: _made_up_name() for task in _ids(tree)}
        undecided = [f"{task.task}/{name}" for task in tree for name in (*task.unresolved, *task.to_adjust)]
        key_names = {key.name[:200]: key.key for key in self._keys.values()} if undecided else {}
        command = RenameTree(label=self._label, new_ids=new_ids, key_names=key_names)
        if isinstance(apply_and_rest(self._ledger, command), Refused):
            raise Unavailable("The label's tasks changed while they were being erased.", "Repeat this command.")

    def rename_history(self, new_ids: Mapping[str, str]) -> None:
        folded = {old.lower(): new for old, new in new_ids.items()}
        mentioning = (found for row in self._candidates(new_ids) if (found := self._mentions(row, folded)))
        for some in in_batches(mentioning):
            command = RenameRows(
                label=self._label,
                found=tuple(row for row, _, _ in some),
                new_ids={task: folded[task] for _, tasks, _ in some for task in tasks},
                key_names={key.name[:200]: key.key for _, _, named in some for key in named},
            )
            apply_and_rest(self._ledger, command)

    def _candidates(self, old_ids: Iterable[str]) -> Iterator[Row]:
        """Side effects and runs come before the operations that need them."""
        ledger = self._ledger
        yield from ledger.every(Effect, prefix=effect_key("", "", "tenant"), limit=AT_ONCE)
        for task in old_ids:
            yield from ledger.every(Effect, prefix=effect_key(task, ""), limit=AT_ONCE)
            for kind in IN_TASK:
                yield from ledger.every(kind, prefix=f"{task}/", limit=AT_ONCE)
        yield from (one for one in ledger.every(Account, prefix=task_scope(ledger.tenant, "")) if one.task is None)
        yield from ledger.every(Note, group="")
        yield from ledger.every_so_far(Reservation, limit=100)
        yield from ledger.every_so_far(Replay)

    def _mentions(self, row: Row, tasks: Mapping[str, str]) -> tuple[RowToRename, set[str], list[Key]] | None:
        texts = set(_texts_in(msgspec.to_builtins(row)))
        named = {getattr(row, "task", None) or row.key.partition("/")[0], *map(task_in_scope, texts)}
        own = {name.lower() for name in named if name and name.lower() in tasks}
        if not (own or self._label in texts):
            return None
        named_keys = [self._keys[text] for text in texts if text in self._keys]
        return RowToRename(cast(Any, kind_of(type(row))), row.key), own, named_keys


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(part)


def _trees(tasks: Sequence[Account]) -> Iterable[list[Account]]:
    """Each task with the topmost of these that it descends from."""
    among, trees = set(_ids(tasks)), defaultdict(list)
    for task in tasks:
        trees[next((name for name in reversed(task.ancestors) if name in among), task.task)].append(task)
    return trees.values()


def _keys(ledger: Ledger) -> list[Key]:
    return list(keys.list_keys(ledger.store, ledger.tenant))


def _names_one_of(glob: str, tasks: set[str]) -> bool:
    """As `t-17`, `t-17*` and `t-17.*` name t-17. `t-*` names no task."""
    parts = glob.strip("*?").split(".")
    return any(".".join(parts[:end]) in tasks for end in range(1, len(parts) + 1))


def _matching_others(ledger: Ledger, globs: set[str], erased: set[str]) -> set[str]:
    tasks = ledger.every(Account, prefix=task_scope(ledger.tenant, "")) if globs else ()
    others = (task.task for task in tasks if task.task and task.task not in erased)
    return {glob for task in others for glob in globs if fnmatchcase(task, glob)}


def _bound_keys(every: Iterable[Key], label: str, globs: set[str]) -> list[Key]:
    name, _, value = label.partition("=")
    return [key for key in every if key.labels.get(name) == value or (key.tasks and globs.issuperset(key.tasks))]


def _erase_keys(ledger: Ledger, bound: Sequence[Key], by: str) -> int:
    for key in bound:
        apply_and_rest(Ledger(ledger.store, OUTSIDE), EraseKey(id=key.key, by=by, tenant=ledger.tenant))
    return len(bound)


def _erase_mentions(ledger: Ledger, label: str) -> None:
    scope = label_scope(ledger.tenant, label)
    _erase_rows(ledger, (note for note in ledger.every(Note, group="") if note.detail.get("label") == label))
    _erase_rows(ledger, (item for item in ledger.every(OutboxItem) if item.event.scope == scope))


def _task_in_note(note: Note) -> str | None:
    return task_in_scope(str(note.detail.get("scope")))


def _accounts(ledger: Ledger, tasks: Iterable[str]) -> list[Account]:
    return [account for task in tasks if (account := ledger.get(Account, task_scope(ledger.tenant, task)))]


def _ids(tasks: Iterable[Account]) -> list[str]:
    return [task.task for task in tasks if task.task]


def _former_ids(tasks: Iterable[Account]) -> dict[str, str]:
    return {task.former_id: task.task for task in tasks if task.former_id and task.task}


def _made_up_name() -> str:
    """Not a digest, which would let anyone test a guess at whose spend this was."""
    return f"erased-{secrets.token_hex(8)}"


def _scrub(ledger: Ledger) -> str | None:
    return ledger.store.scrub() if isinstance(ledger.store, Database) else ledger.apply(FinishErasure())
