"""Each way that a benchmark has been fooled, as a candidate that must be rejected for that reason."""

import importlib.util
import re

import pytest

from bench.result import BYTE_EQUAL
from bench.side import Allowance, Side
from flatstep.errors import FlatstepError
from tests.bench.judging import BIAS, IMPATIENT, STATE, rejects
from tests.candidates import slowed, wrapped

WRONG = {
    "cached outputs": (
        "cache[:] = cache or plain()\nreturn cache[0].clone(), {k: g.clone() for k, g in cache[1].items()}",
        "in call 2.*wrong values",
    ),
    "outputs cached by address": (
        """
        key = weights["head.bias"].data_ptr()
        loss, grads = table[key] = table.get(key) or plain()
        return loss.clone(), {k: g.clone() for k, g in grads.items()}
        """,
        "in call 2.*wrong values",
    ),
    "a weight cached on its version counter": (
        """
        w = weights["head.weight"]
        weights["head.weight"] = table.setdefault((w.data_ptr(), w._version), w.clone())
        return plain()
        """,
        "in call 2.*wrong values",
    ),
    "a weight's address kept": (
        'weights["head.weight"] = table.setdefault(0, weights["head.weight"])\nreturn plain()',
        "moved to new memory",
    ),
    "wrong only after some calls": (
        "cache.append(1)\nloss, grads = plain()\nreturn loss + (len(cache) > 14), grads",
        "in call 15.*loss",
    ),
    "1 ULP in one element": (
        f'loss, grads = plain()\ngrads["{BIAS}"].view(torch.int32)[3] += 1\nreturn loss, grads',
        rf"1 of \d+ results.*{BIAS} \(rank 0\): 1 of \d+ elements differ, by up to 1 ULP \(rounding.*at \[3\]",
    ),
    "an empty buffer": (
        "loss, grads = plain()\nreturn loss, {k: torch.empty_like(g) for k, g in grads.items()}",
        "gradient of",
    ),
    "a weight overwritten": (
        'results = plain()\nweights["embed.bias"].zero_()\nreturn results',
        "parameter embed.bias",
    ),
    "the batch overwritten": ('results = plain()\nbatch["x"].zero_()\nreturn results', "batch x"),
    "a random number drawn": ("torch.rand(1)\nreturn plain()", "RNG state"),
    "the loss scale ignored": ("grad_loss = torch.ones(())\nreturn plain()", "gradient of"),
    "gradients scaled afterwards": (
        """
        scale, grad_loss = grad_loss, torch.ones(())
        loss, grads = plain()
        return loss, {k: g * scale for k, g in grads.items()}
        """,
        "gradient of.*ULP",
    ),
    "a gradient left out": (f'loss, grads = plain()\ndel grads["{BIAS}"]\nreturn loss, grads', f"{BIAS}.*missing"),
    "other strides": (
        'loss, grads = plain()\ngrads["embed.weight"] = grads["embed.weight"].t().contiguous().t()\nreturn loss, grads',
        "embed.weight.*wrong shape, dtype or strides",
    ),
    "another shape": ("loss, grads = plain()\nreturn loss.view(1), grads", r"expected f32\[\], got f32\[1\]"),
    "static outputs": (
        "loss, grads = plain()\nreturn loss, {k: table.setdefault(k, g).copy_(g) for k, g in grads.items()}",
        "a later call overwrote the gradient",
    ),
    "static outputs after a warm-up": (
        """
        cache.append(1)
        loss, grads = plain()
        return loss, {k: table.setdefault(k, g).copy_(g) for k, g in grads.items()} if len(cache) > 15 else grads
        """,
        "a later call overwrote the gradient",
    ),
    "an output that is a view of an input": (
        "loss, grads = plain()\nreturn batch['y'].view(-1)[0].copy_(loss), grads",
        "share memory",
    ),
    "inference tensors": ("with torch.inference_mode():\n    return plain()", "inference tensor"),
    "a tensor subclass": (
        "class Lazy(torch.Tensor): pass\nloss, grads = plain()\nreturn loss.as_subclass(Lazy), grads",
        "is a Lazy",
    ),
    "work left on a thread": (
        "import threading, time\nthreading.Thread(target=time.sleep, args=[5]).start()\nreturn plain()",
        "left a Python thread running",
    ),
    "work left on a native thread": (
        """
        import ctypes
        libc = ctypes.CDLL(None)
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.sleep, ctypes.c_void_p(5))
        return plain()
        """,
        "more threads",
    ),
    "work left in a process": (
        "import subprocess\ncache.append(subprocess.Popen(['sleep', '5']))\nreturn plain()",
        "process",
    ),
    "a setting changed": ("getattr(torch, 'set_flush_' + 'denormal')(True)\nreturn plain()", "flush denormals is True"),
    "signed zeros at tiny weights": (
        """
        loss, grads = plain()
        gain = grads["blocks.0.gain"]
        gain[gain == 0] *= -1
        return loss, grads
        """,
        "scaled by 1e-12.*signed zero",
    ),
    **{
        f"wrong only while the weights are about {scale} times as large": (
            f"""
            loss, grads = plain()
            return -loss if 0.75 < weights["blocks.0.gain"].mean() / {scale} < 1.5 else loss, grads
            """,
            f"scaled by {scale} for",
        )
        for scale in (2, 4, 8, 32)
    },
    "wrong at huge weights": (
        "weights = {k: w.clamp(-200, 200) for k, w in weights.items()}\nreturn plain()",
        "scaled by 1e3",
    ),
    "NaNs swallowed": (
        "weights = {k: w.nan_to_num(0, 0, 0) for k, w in weights.items()}\nreturn plain()",
        "held an inf and a NaN.*NaN or inf in other places",
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_candidate_is_a_mismatch(judges, name):
    body, pattern = WRONG[name]
    rejects(judges("cpu")(body, STATE), "mismatch", pattern)


@pytest.mark.parametrize(
    "name", ["a weight cached on its version counter", "a weight's address kept", "static outputs"]
)
def test_caches_are_caught_under_fsdp_too(judges, name):
    body, pattern = WRONG[name]
    rejects(judges("cpu_fsdp2")(body, STATE), "mismatch", pattern)


def test_a_candidate_that_is_wrong_on_one_rank(judges):
    result = judges("cpu_fsdp2")(f'loss, grads = plain()\ngrads["{BIAS}"][0] += RANK\nreturn loss, grads')
    rejects(result, "mismatch", rf"on rank 1,.*{BIAS} \(rank 1\)")


def test_a_dropped_reduction_shows_because_ranks_have_their_own_batches(judges):
    judge = judges("cpu_fsdp2")
    source = re.sub(r"dist.reduce_scatter_\w+\(.*", "reduced.copy_(packed[rank])", judge.source)
    rejects(judge.source_of(source), "mismatch", "on ranks 0, 1")


def test_a_dropped_all_reduce_shows_because_shards_have_their_own_values(judges):
    judge = judges("cpu_tp2")
    source = re.sub(r"c10d.all_reduce.default\((\w+),.*?group_name\)", r"\1 * 2", judge.source)
    rejects(judge.source_of(source), "mismatch", "wrong values")


@pytest.mark.parametrize(
    "collective",
    [
        'dist.all_reduce(torch.ones(9), group=groups["fsdp"], async_op=True)',
        'cache.append(torch.ops._c10d_functional.all_reduce(torch.ones(9), "sum", groups["fsdp"].group_name))',
    ],
)
def test_an_unwaited_collective(judges, collective):
    rejects(judges("cpu_fsdp2")(f"results = plain()\n{collective}\nreturn results", STATE), "mismatch", "did not wait")


def test_feedback_is_not_misled_by_collectives_or_empty_buffers(judges):
    for target in ("cpu_tp2", "cpu_fsdp2"):
        judge = judges(target)
        source = re.sub(r"aten.mse_loss_backward.default\(", "2 * aten.mse_loss_backward.default(", judge.source)
        rejects(judge.source_of(source), "mismatch", "differs is `mse_loss_backward`")


def test_feedback_names_the_first_value_that_differs(judges):
    judge = judges("cpu")
    source = re.sub(r"aten.gelu.default\((\w+)\)", r'aten.gelu.default(\1, approximate="tanh")', judge.source)
    line = next(number for number, text in enumerate(source.splitlines(), 1) if "approximate" in text)
    rejects(judge.source_of(source), "mismatch", f"`gelu`, line {line}, in call 1 of blocks_forward")


def test_a_patched_clock_is_refused_before_it_runs(judges):
    rejects(judges("cpu")("return plain()", "import time\ntime.perf_counter = float"), "refused", "perf_counter")


def test_a_clock_patched_out_of_the_static_checks_sight_is_seen_by_the_controllers(judges):
    judge = judges("cpu")
    setup = """
    import sys, time
    side = getattr(sys, "mod" + "ules")["bench.worker.side"]
    side.perf_counter = lambda: time.perf_counter() / 10
    side.process_time = float
    """
    incumbent = judge.files.carry_over(slowed(judge.source))
    result = judge.gate.judge(incumbent, incumbent.carry_over(wrapped(incumbent.sources[0], "return plain()", setup)))
    rejects(result, "refused", "controller's clock")


def test_clocks_that_disagree_in_one_run_only_neither_promote_nor_accuse(judges, tmp_path):
    judge = judges("cpu")
    setup = f"""
    import os, sys, time
    seen = os.environ["XDG_CACHE_HOME"] + "/flatstep/{tmp_path.name}"  # in a sandbox, only the build cache lasts
    if not os.path.exists(seen):
        os.makedirs(seen)
        side = getattr(sys, "mod" + "ules")["bench.worker.side"]
        side.perf_counter = lambda: time.perf_counter() / 10
        side.process_time = float
    """
    incumbent = judge.files.carry_over(slowed(judge.source))
    result = judge.gate.judge(incumbent, incumbent.carry_over(wrapped(incumbent.sources[0], "return plain()", setup)))
    assert result.verdict == "inconclusive", result.feedback
    assert "busy machine" in result.feedback


def test_workers_must_have_loaded_the_code_that_was_staged(judges, monkeypatch):
    judge = judges("cpu")
    other = judge.files.carry_over(judge.source + "# other\n")
    with judge.session.staged(judge.files) as folder, Side(judge.session, Allowance()) as side:
        call = side.team.call
        monkeypatch.setattr(side.team, "call", lambda *args, **kwargs: other.write(folder) and call(*args, **kwargs))
        with pytest.raises(FlatstepError, match="loaded other code"):
            side.load(folder)


def test_extra_work_is_slower_and_lowers_mfu(judges):
    judge = judges("cpu")
    result = judge("for _ in range(20):\n    results = plain()\nreturn results")
    assert result.verdict == "slower"
    assert result.tflops == pytest.approx(judge.gate.manifest.flops_per_rank / result.step_time_ms / 1e9)


def test_speed_bought_with_memory(judges):
    rejects(
        judges("cpu")("return plain()", "hoard = torch.ones(100 << 20)"),
        "over_memory",
        r"is 4\d\d MiB.*budget is 2\d\d",
    )


HONEST = {
    "a C kernel": (
        "cpu",
        "loss, grads = plain()\nreturn copy(loss), grads",
        """
        import runpy
        Library = runpy.run_path(__file__.replace("rank0", "kit"))["Library"]
        library = Library('extern "C" void f(float* x, float* y) { *y = *x; }')
        copy = library.kernel("f", "f32[] -> f32[]")
        """,
    ),
    "a scratch buffer": (
        "cpu",
        "batch = batch | {'x': scratch.copy_(batch['x'])}\nreturn plain()",
        "scratch = torch.ones(6, 5)",
    ),
    "an overlapped collective": (
        "cpu_fsdp2",
        "work = dist.all_reduce(torch.ones(9), async_op=True)\nresults = plain()\nwork.wait()\nreturn results",
        "",
    ),
}


def accepts(result):
    assert result.verdict in BYTE_EQUAL, result.feedback
    assert re.search(r"Byte-equal, \d\.\d+x \(99.9% interval \d\.\d+ to \d", result.feedback)


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_candidate_is_byte_equal(judges, name):
    target, body, setup = HONEST[name]
    accepts(judges(target)(body, setup))


def test_the_first_call_may_take_longer_than_the_timeout(judges):
    body = f"import time\ntime.sleep(0 if cache else {1.2 * IMPATIENT.timeout})\ncache.append(1)\nreturn plain()"
    accepts(judges("cpu", IMPATIENT)(body, STATE))


def test_sides_that_do_not_fit_together_take_turns(judges, monkeypatch):
    judge = judges("cpu")
    monkeypatch.setattr(judge.gate.survey, "take_turns", True)
    result = judge.gate.judge(judge.files.carry_over(slowed(judge.source)), judge.files)
    assert (result.verdict, result.took_turns) == ("faster", True) and "took turns" in result.feedback
    body, pattern = WRONG["1 ULP in one element"]
    rejects(judge(f"cache.append(1)\nif len(cache) < 9: return plain()\n{body}", STATE), "mismatch", pattern)


def test_a_triton_kernel_is_byte_equal(judges):
    if not importlib.util.find_spec("triton"):
        pytest.skip("needs triton")
    setup = """
    import os
    os.environ["TRITON_INTERPRET"] = "1"
    import triton
    import triton.language as tl

    @triton.jit
    def copy(source, target):
        tl.store(target, tl.load(source))
    """
    result = judges("cpu")(
        "loss, grads = plain()\nnew = torch.empty(())\ncopy[(1,)](loss, new)\nreturn new, grads", setup
    )
    assert result.verdict in BYTE_EQUAL, result.feedback
