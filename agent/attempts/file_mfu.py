"""A file has one MFU: the first that was measured for it. Measuring it again would only show the machine's drift."""

import math

from agent.attempts.history import runs_of
from agent.log.events import Measured
from bench.result import Result
from flatstep.files.rank_files import RankFiles
from flatstep.files.stored import StoredWorkload


def logged_result(stored: StoredWorkload, files: RankFiles) -> Result | None:
    """From the latest run that had `files` as its incumbent: their promotion, or else the run's opening measurement."""
    for log in runs_of(stored, None):
        results = [each.result for each in log.attempts if each.promoted and each.digest == files.digest]
        if log.started.digest == files.digest:
            results += [event.result for event in log.events if isinstance(event, Measured)]
        if results:
            return results[0]
    return None


def with_known_mfu(result: Result, stored: StoredWorkload, files: RankFiles) -> Result:
    """A new measurement of `files`, with the MFU that they already have, unless that was a share of another peak."""
    known = logged_result(stored, files)
    if known and known.mfu and known.tflops and result.mfu and result.tflops:
        is_same_peak = math.isclose(known.tflops / known.mfu, result.tflops / result.mfu)
        return result.model_copy(update={"mfu": known.mfu, "tflops": known.tflops}) if is_same_peak else result
    return result
