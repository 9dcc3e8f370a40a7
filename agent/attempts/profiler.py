"""The incumbent's profile: taken once, and kept in the log for prompts and for the report."""

from collections.abc import Callable
from dataclasses import dataclass

from agent.log.events import Profiled
from agent.log.run_log import RunLog
from bench.gate import Gate
from bench.result import Profile
from flatstep.errors import FlatstepError
from flatstep.files.rank_files import RankFiles


@dataclass
class Profiler:
    """Profiles each incumbent once."""

    gate: Gate
    log: RunLog
    status: Callable[[str], None]

    def of(self, files: RankFiles) -> Profile:
        if (logged := self.log.profile_of(files)) is not None:
            return logged
        self.status("Profiling the incumbent")
        try:
            profile = self.gate.profile(files)
        except FlatstepError as failure:  # no reason to end the run
            profile = Profile(text=f"It could not be profiled. {failure}")
        self.log.append(Profiled(digest=files.digest, **profile.model_dump()))
        return profile
