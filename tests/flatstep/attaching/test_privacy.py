"""No value of the user's reaches git, and a script runs only the files that were made for its model."""

import json
import shutil
import stat

import numpy
import pytest
import torch
from torch import nn

import flatstep
from flatstep import FlatstepError
from tests.commands import git

OFFSETS = 0.4242 + torch.arange(4.0)


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.config = nn.Linear(4, 4), {"scale": 1.5, "key": "MARKED-KEY", "MARKED-NAME": 4242000}
        self.tables, self.array = [torch.randn(4, 40)], numpy.float32(0.4242) + numpy.arange(4, dtype="float32")

    def forward(self, x, note):
        x = self.layer(x - OFFSETS) * torch.from_numpy(self.array)
        return (x @ self.tables[0]).square().mean() * self.config["scale"]


def training(change=lambda model: None, note="MARKED-TEXT"):
    def train(prepare):
        model = prepare(Configured())
        for step in range(8):
            if step == 5:
                change(model)
            model(torch.randn(2, 4), note).backward()
        return (model,)

    return train


@pytest.fixture(scope="module")
def made(tmp_path_factory, outcome, optimize):
    root, threads = tmp_path_factory.mktemp("private"), torch.get_num_threads()
    torch.set_num_threads(1)
    outcome(training(), root)
    torch.set_num_threads(threads)
    optimize(root)
    return root


def test_git_gets_no_text_no_entry_and_no_plain_tensor(made, outcome):
    committed = git(made, "log", "--patch", "--text")
    assert 'weights["tables[0]"]' in committed and "MARKED" not in committed
    assert "0.424" not in committed and "4242000" not in committed and git(made, "ls-files", "*.pt") == ""
    found, counts = outcome(training(), made)
    assert found == outcome(training())[0] and counts.flat == 8


@pytest.mark.filterwarnings("ignore:flatstep")
@pytest.mark.parametrize(
    "train",
    [
        training(lambda model: model.config.update(scale=2.5)),
        training(lambda model: model.tables[0].mul_(2)),
        training(lambda model: model.tables.insert(0, torch.ones(4, 40))),
        training(lambda model: model.array.fill(3)),
        training(note="another"),
    ],
    ids=["an entry", "a write", "another tensor", "an array", "a text"],
)
def test_a_value_that_is_not_stored_is_still_guarded(made, outcome, tmp_path, train):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    assert outcome(train, tmp_path)[0] == outcome(train)[0]


def test_only_its_owner_can_read_a_recording(made):
    folder = made / "targets/cpu/recordings/configured"
    assert {stat.S_IMODE(path.stat().st_mode) & 0o77 for path in (folder, *folder.iterdir())} == {0}


def test_an_older_manifest_is_migrated_and_that_is_said_once(made, open_session, outcome, tmp_path):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("targets/cpu/*/configured*.json"):
        fields = json.loads(path.read_text())
        fields["halves"]["call"]["1"] = "'MARKED-TEXT'"
        path.write_text(json.dumps(fields))
    git(tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "--all", "--message", "Older")
    assert outcome(training(), tmp_path)[1].flat == 8
    said = []
    for _ in range(2):
        open_session("cpu", tmp_path, said.append).close()
    assert sum("git's history" in line for line in said) == 1
    assert "MARKED" not in "".join(path.read_text() for path in tmp_path.glob("targets/cpu/*/*.json"))
    assert git(tmp_path, "status", "--porcelain", "--untracked-files=no") == ""


def test_the_files_of_another_class_are_not_run(made, tmp_path):
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    with (tmp_path / "targets/cpu/optimized_models/configured_rank0.py").open("a") as file:
        file.write(f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    (model,) = training()(lambda _: flatstep.attach(type("Other", (Configured,), {})(), root=tmp_path))
    assert flatstep.counts(model).flat == 0 and not (tmp_path / "ran").exists()


class _Marking:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_under_on_a_recording_is_unpickled_only_in_the_sandbox(made, optimize, tmp_path):
    root = shutil.copytree(made, tmp_path / "root")
    torch.save(_Marking(tmp_path / "marked"), root / "targets/cpu/recordings/configured/model.pt")
    with pytest.raises(FlatstepError):
        optimize(root, sandbox="on")
    assert not (tmp_path / "marked").exists()
