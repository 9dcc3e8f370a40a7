"""Kernels that give the right bits and still misuse memory. Each rejection names the line."""

import re
from pathlib import Path

import pytest

from bench.result import BYTE_EQUAL
from bench.worker.safety.native import KIT_EDITS
from flatten import kit
from tests.bench.judging import Judge, rejects
from tests.candidates import wrapped

KERNEL = '''
import runpy
Library = runpy.run_path(__file__.replace("rank0", "kit"))["Library"]
library = Library(r"""
{head}
extern "C" void copy(const float* x, float* y) {{
  for (int i = 0; i < 8; ++i) y[i] = x[i];
  {line}
}}
""")
copy = library.kernel("copy", "f32[8] -> f32[8]")
'''
COPY = 'loss, grads = plain()\ngrads["1.bias"] = copy(grads["1.bias"])\nreturn loss, grads'
KIT = '#include "kit.h"'


def with_kernel(judge, line, head=""):
    setup = KERNEL.format(head=head, line=line)
    return judge(COPY, setup), wrapped(judge.source, COPY, setup)


def names_line(result, source, line, pattern):
    number = source.split("\n").index(f"  {line}") + 1
    assert result.verdict in ("crash", "mismatch"), result.feedback
    assert re.search(rf"{pattern}.*\nAt \w+.py, line {number}: {re.escape(line[:30])}", result.feedback), (
        result.feedback
    )


FAULTS = {
    "a write past the end": (
        "y[8] = 0;",
        "",
        r"writes past the end of the tensor that line \d+ made \(at byte 32 of 32\)",
    ),
    "a write that restores the value": ("((volatile float*)y)[-1] = y[-1];", "", "before the start of"),
    "a read past the end": ("volatile float unused = x[9];", "", "reads past the end of"),
    "a wild write": ("y[1l << 44] = 0;", "", "bad address"),
    "a local array overrun": ("volatile int at = 4; float own[4] = {}; y[0] += own[at] * 0;", "", "outside its bounds"),
    "a local never written": (
        "volatile int no = 0; float top; if (no) top = x[0]; if (top < -1e38f) y[0] = 0;",
        "",
        "local variable that nothing has written",
    ),
    "a vector past the end": ("volatile float unused = load(x + 4)[3];", KIT, "reads past the end of"),
    "a Scratch overrun": (
        "Scratch room(64); ((volatile float*)room.at())[16] = 0;",
        KIT,
        "writes past the end of a Scratch",
    ),
    "a Scratch never written": ("Scratch room(64); volatile float unused = room.at()[3];", KIT, "nothing has written"),
    "a matmul too large": (
        "Scratch c(64); matmul({3, 2, 4, {x, 4, 1}, {x, 2, 1}, c.at(), 2});",
        KIT,
        "reads past the end of",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_a_kernel_is_put_down_to_its_line(on_tokens, name):
    line, head, pattern = FAULTS[name]
    names_line(*with_kernel(on_tokens, line, head), line, pattern)


def test_a_kernel_that_leaves_its_tensor_only_on_an_ignored_label(on_tokens):
    setup = """
    import runpy
    library = runpy.run_path(__file__.replace("rank0", "kit"))["Library"](
        'extern "C" void peek(const float* x, const long* labels) { volatile float a = x[labels[0]] + x[labels[1]]; }'
    )
    peek = library.kernel("peek", "f32[8], i64[2] ->")
    """
    result = on_tokens('peek(weights["1.bias"], batch["1"])\nreturn plain()', setup)
    rejects(
        result, "crash", r"reads before the start of the parameter 1.bias \(at byte -400 of 32\).*Called from.*peek"
    )


def test_foreign_code_that_reads_past_a_tensor_meets_a_guard_page(on_tokens):
    body = "import ctypes\nx = torch.zeros(16)\nctypes.string_at(x.data_ptr(), 68)\nreturn plain()"
    rejects(on_tokens(body), "crash", r"outside its tensors.*SIGSEGV.*rank0.py, line \d+, in step")


def test_an_unwritten_tensor_that_is_harmless_while_it_holds_small_numbers(on_tokens):
    body = "loss, grads = plain()\nspare = torch.empty(1 << 24)\nreturn loss - spare[1 << 23].abs() * 0, grads"
    rejects(on_tokens(body), "mismatch", r"nothing has written.*changes the loss.\nAt .*spare = torch.empty")


def test_a_step_may_resize_its_tensors_and_their_storages(on_tokens):
    body = """
    torch.ones(4).resize_(400).zero_()
    torch.cat([torch.ones(3)] * 2, out=torch.empty(1)[:0])
    storage = torch.ones(4).untyped_storage()
    storage.resize_(0), storage.resize_(16)
    return plain()
    """
    result = on_tokens(body)
    assert result.verdict in BYTE_EQUAL, result.feedback


def test_a_fault_on_one_rank(judges):
    body = "import ctypes\nloss, grads = plain()\nctypes.memset(loss.data_ptr() + 4, 0, RANK)\nreturn loss, grads"
    rejects(judges("cpu_fsdp2")(body), "crash", r"writes past the end of.*ctypes.memset")


def test_sides_that_leave_no_room_are_inspected_after_their_timing(on_tokens, monkeypatch):
    monkeypatch.setattr(on_tokens.gate.survey, "has_spare_room", False)
    line, _, pattern = FAULTS["a read past the end"]
    names_line(*with_kernel(on_tokens, line), line, pattern)


def test_each_edit_of_the_kit_applies():
    assert all(kit.header().count(text) == 1 for text in KIT_EDITS)


@pytest.fixture(scope="module")
def on_two_threads(open_session, tmp_path_factory):
    model = f"{Path(__file__).with_name('rare_workloads.py')}:tokens"
    with open_session("cpu", tmp_path_factory.mktemp("root"), model=model, threads=2) as session:
        judge = Judge(session)
        judge.gate.survey.stresses.clear()  # two threads crawl on a busy machine
        yield judge


RACES = {
    "two writes": ("parallel(0, 2, 1, [=](long, long) { y[0] = x[0]; });", KIT),
    "a read and a write": (
        "parallel(0, 2, 1, [=](long i, long) { ((volatile float*)y)[i] = y[1 - i] * 0 + x[i]; });",
        KIT,
    ),
    "a thread of its own": ("std::thread other([=] { y[0] = x[0]; }); y[0] = x[0]; other.join();", "#include <thread>"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RACES)
def test_a_race_is_found_though_it_changes_no_bit(on_two_threads, name):
    line, head = RACES[name]
    names_line(*with_kernel(on_two_threads, line, head), line, "Two threads race")


@pytest.mark.slow
def test_threads_that_share_only_what_they_may_are_byte_equal(on_two_threads):
    lines = """
    static int calls;
    parallel(0, 8, 1, [=](long first, long last) {
      Scratch room(64);
      store(room.at(), sleef_exp(splat(x[0])));
      __atomic_fetch_add(&calls, 1, __ATOMIC_RELAXED);
      for (long i = first; i < last; ++i) y[i] = x[i];
    });
    parallel(0, 8, 1, [=](long first, long last) { for (long i = first; i < last; ++i) y[7 - i] = x[7 - i]; });
    """
    result, _ = with_kernel(on_two_threads, lines, KIT)
    assert result.verdict in BYTE_EQUAL, result.feedback
