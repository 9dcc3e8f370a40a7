"""A candidate with streams or collectives under way must wait for them. The check is in `bench.worker.waits`."""

import ast
from itertools import pairwise

from bench.faults import FAULT_STATUS
from bench.gate.sizes import proven_draws
from bench.result import Rejection
from bench.side import Allowance, Draw, Side
from flatstep.files.rank_files import RankFiles
from flatstep.files.sizes import Sizes
from flatten.control.launcher import new_seed
from flatten.control.session import Session
from flatten.workers.team import TeamFailure

_WORDS = ("stream", "async", "wait", "future", "c10d", "functional_collectives", "isend", "irecv")
_CALLS = 2  # a file may prefetch, or capture a graph, only from its second call on


class Unchecked(Rejection):
    """The candidate failed while its waits were watched, and not for a missing one."""


def may_overlap(source: str) -> bool:
    """Whether any name in the file has to do with streams or with waiting, but for collectives that wait at once."""
    tree = ast.parse(source)
    harmless = {node for statement in _waiting_at_once(tree) for node in ast.walk(statement)}
    nodes = (node for node in ast.walk(tree) if node not in harmless)
    names = (getattr(node, field, None) for node in nodes for field in ("id", "attr", "arg", "name", "module"))
    return any(word in name.lower() for name in names if isinstance(name, str) for word in _WORDS)


def _waiting_at_once(tree: ast.Module) -> list[ast.AST]:
    """What flattening writes for tp and ep: `a = c10d.all_reduce.default(x, ...)`, and at once the wait for `a`."""
    found: list[ast.AST] = []
    waited: set[str] = set()
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name("c10d")]):
                found.append(node)
        body = node.body if isinstance(node, ast.FunctionDef) else []
        for first, second in pairwise(each for each in body if not isinstance(each, ast.Delete)):
            match first, second:
                case (
                    ast.Assign([ast.Name(started)], ast.Call(ast.Attribute(ast.Attribute(ast.Name("c10d"))) as start)),
                    ast.Assign([ast.Name(result)], ast.Call(wait, [ast.Name(argument)])),
                ) if argument == started and ast.unparse(wait) == "c10d.wait_tensor.default":
                    found += [start, wait]
                    waited.add(result)
    return found + [node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id in waited]


def require_waits(session: Session, files: RankFiles, allowance: Allowance, sizes: Sizes | None) -> None:
    """Raises `Rejection`. A file that overlaps nothing is not run."""
    if not may_overlap(files.sources[0]):
        return
    roomy = Allowance(allowance.call_s, allowance.setup_s, allowance.resident_bytes and 2 * allowance.resident_bytes)
    with session.staged(files) as folder, Side(session, roomy) as side:
        try:
            side.load(folder)
            side.team.call("waits.start", allowance.setup_s)
            for draw in [*(Draw(new_seed()) for _ in range(_CALLS)), *proven_draws(sizes)]:
                side.team.call("prepare", allowance.setup_s, **draw._asdict())
                side.team.call("waits.run", allowance.setup_s)
        except TeamFailure as failure:
            if failure.status == FAULT_STATUS:
                raise Rejection("mismatch", str(failure).partition("\n")[2].strip()) from None
            verdict = "over_memory" if failure.cause == "memory" else failure.kind
            raise Unchecked(verdict, f"In the run that checks its waits: {failure}") from None
