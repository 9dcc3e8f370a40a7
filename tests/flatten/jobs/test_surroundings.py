import linecache
import traceback

from flatten.jobs.surroundings import find_surroundings


def test_source_that_a_stack_trace_quotes_is_no_input(tmp_path):
    (data := tmp_path / "gain.txt").write_text("2")
    linecache.clearcache()
    assert find_surroundings(lambda: (traceback.format_stack(), data.read_text())).files == [str(data)]
