import pytest

from flatstep.errors import FlatstepError
from flatstep.files.model_names import locate_model
from flatstep.files.settings import settings_text
from flatstep.files.stored import StoredWorkload
from flatstep.files.target import Target
from tests.commands import PROJECT


def store(root, text, name="mine"):
    path = root / "targets" / "cpu" / f"{name}.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_a_new_target_has_a_default_workload_and_writes_nothing(tmp_path):
    assert StoredWorkload.select("cpu", root=tmp_path).name == "llama3_tiny"
    assert StoredWorkload.select("a100-sm80_fsdp8", root=tmp_path).name == "llama3_8b"
    assert not list(tmp_path.iterdir())


def test_the_shipped_target_is_the_8b_in_bf16_with_checkpointing(tmp_path):
    settings = StoredWorkload.select("h100-sm90_tp2_fsdp4", root=PROJECT).settings
    assert (settings.model, settings.dtype, settings.ac) == ("llama3_8b", "bfloat16", "full")
    assert (settings.batch_size, settings.seq_len) == (1, 8192)
    assert settings == StoredWorkload.select("h100-sm90_tp2_fsdp4", root=tmp_path).settings


def test_flags_override_the_file_and_the_file_overrides_the_preset(tmp_path):
    store(tmp_path, 'model = "llama3_small"\nseq_len = 16\nthreads = 2\n')
    settings = StoredWorkload.select("cpu", root=tmp_path, threads=3, ac=None).settings
    assert (settings.batch_size, settings.seq_len, settings.threads, settings.ac) == (2, 16, 3, "none")


def test_one_of_several_workloads_is_chosen_by_name_or_by_model(tmp_path):
    store(tmp_path, 'model = "llama3_small"', "a")
    store(tmp_path, 'model = "llama3_debug"', "b")
    with pytest.raises(FlatstepError, match="several workloads: a, b"):
        StoredWorkload.select("cpu", root=tmp_path)
    for choice in ({"name": "b"}, {"model": "b"}, {"model": "llama3_debug"}):
        assert StoredWorkload.select("cpu", root=tmp_path, **choice).name == "b"
    with pytest.raises(FlatstepError, match="its own --name"):
        StoredWorkload.select("cpu", root=tmp_path, name="a", model="llama3_tiny")


def test_a_models_file_is_stored_from_the_root(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "my model.py").touch()
    monkeypatch.chdir(tmp_path / "src")
    stored = StoredWorkload.select("cpu", root=tmp_path, model="my model.py:build")
    assert (stored.name, stored.settings.model) == ("my_model", "src/my model.py:build")


def test_a_models_file_beside_the_root_stays_relative_within_the_repository(tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / "gpt.py").touch()
    stored = StoredWorkload.select("cpu", root=tmp_path / "exp/one", model=f"{tmp_path}/gpt.py:build")
    assert stored.settings.model == "../../gpt.py:build"
    assert locate_model(stored.settings.model, stored.root, Target("cpu")) == f"{tmp_path}/gpt.py:build"


def test_a_new_name_starts_from_the_only_workload_and_never_from_the_default(tmp_path):
    store(tmp_path, 'model = "llama3_small"\nseq_len = 16')
    settings = StoredWorkload.select("cpu", root=tmp_path, name="half", dtype="bf16").settings
    assert (settings.model, settings.seq_len, settings.dtype) == ("llama3_small", 16, "bfloat16")
    store(tmp_path, 'model = "llama3_debug"', "other")
    with pytest.raises(FlatstepError, match="a new one needs --model"):
        StoredWorkload.select("cpu", root=tmp_path, name="half")


def test_a_file_saved_on_windows_is_read(tmp_path):
    store(tmp_path, b'\xef\xbb\xbfmodel = "llama3_tiny"\r\ndtype = "BF16"\r\n')
    assert StoredWorkload.select("cpu", root=tmp_path).settings.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('model = "llama3_tiny', "not valid TOML.*line 1"),
        ('model = "llama3_tiny"\nseq_length = 8', "unknown key 'seq_length'. Did you mean seq_len"),
        ('model = "llama3_tiny"\nseq_len = 0', "seq_len = 0: it should be greater than 0"),
        ('model = "llama3_tiny"\nseq_len = true', "seq_len = True"),
        ('model = "llama3_tiny"\nac = "some"', "'none', 'selective' or 'full'"),
        ('format = 2\nmodel = "llama3_tiny"', "has format 2"),
        ("", "'model' is missing"),
        (b"caf\xe9", "not UTF-8"),
    ],
)
def test_a_broken_file_is_named_with_its_fault(tmp_path, text, message):
    store(tmp_path, text)
    with pytest.raises(FlatstepError, match=f"mine.toml.*{message}"):
        StoredWorkload.select("cpu", root=tmp_path)


def test_a_changed_setting_keeps_the_files_comments(tmp_path):
    path = store(tmp_path, '# mine\nmodel = "llama3_tiny"\nseq_len = 16  # short\n')
    text = settings_text(StoredWorkload.select("cpu", root=tmp_path, seq_len=32).settings, path)
    assert text.startswith('# mine\nmodel = "llama3_tiny"\nseq_len = 32  # short\n')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_workload_file_is_read_as_people_type_it_and_keeps_their_spelling(tmp_path, encoding):
    file = tmp_path / "mes modèles/targets/H100-SM90_FSDP4_TP2/Modèle un.TOML"
    file.parent.mkdir(parents=True)
    file.write_bytes(
        'Model = " LLAMA3_8B"\r\nSeq-Len = 16  # short\r\nDTYPE = "BF16"\r\nac = "Full"\r\n'.encode(encoding)
    )
    stored = StoredWorkload.select("h100-sm90_tp2_fsdp4", root=file.parents[2], seq_len=32)
    assert (stored.name, stored.settings_file) == ("Modèle un", file)
    assert (stored.settings.model, stored.settings.dtype, stored.settings.ac) == ("llama3_8b", "bfloat16", "full")
    assert "Seq-Len = 32  # short" in settings_text(stored.settings, file)


def test_a_key_that_is_set_in_two_spellings_is_refused(tmp_path):
    (tmp_path / "targets/cpu").mkdir(parents=True)
    (tmp_path / "targets/cpu/a.toml").write_text('model = "llama3_tiny"\nseq_len = 8\nSEQ_LEN = 16\n')
    with pytest.raises(FlatstepError, match="sets seq_len twice"):
        StoredWorkload.select("cpu", root=tmp_path)
