"""The incumbent's profile: taken once, and kept in the log for prompts and for the report."""

from collections.abc import Callable
from dataclasses import dataclass

from agent.events import Profiled
from agent.run_log import RunLog
from bench.gate import Gate
from flatten.rank_files import RankFiles


@dataclass
class Profiler:
    gate: Gate
    log: RunLog
    status: Callable[[str], None]

    def of(self, files: RankFiles) -> str:
        for event in reversed(self.log.events):
            if isinstance(event, Profiled) and event.digest == files.digest:
                return event.text
        self.status("Profiling the incumbent")
        text = self.gate.profile(files)
        self.log.append(Profiled(digest=files.digest, text=text))
        return text
