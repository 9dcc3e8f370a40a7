import pytest

from tests import random_modules
from tests.eager_bits import differences_from_eager

SETTINGS = [{}, {"ac": "full"}, {"dtype": "bf16"}, {"ac": "selective"}, {"autocast": True}]


@pytest.mark.parametrize("seed", range(1, 11))
def test_the_written_file_equals_eager(flattened, tmp_path, seed):
    files = flattened("cpu", f"{random_modules.__file__}:build", seq_len=seed, **SETTINGS[seed % len(SETTINGS)])
    assert "def layers_backward" in files.sources[0]
    assert not differences_from_eager(tmp_path)
