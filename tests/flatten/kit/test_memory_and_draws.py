import random

import psutil
import pytest
import torch

from flatten.kit import header
from flatten.kit.library import Library

SOURCE = """extern "C" {
void draw(GeneratorState* state, float* mask, long count, double chance) { bernoulli(*state, mask, count, chance); }
void ones(float* y) { FOR(i, 0, 1 << 16) y[i] = 1; }
}"""


@pytest.fixture(scope="module")
def library():
    library = Library(header() + SOURCE)
    library.release = library.keep_memory()
    return library


def test_a_mask_and_the_state_after_it_are_torchs(library):
    if (draw := library.bernoulli("draw")) is torch.Tensor.bernoulli_:
        pytest.skip("this torch draws its masks in another way")

    def masks(draw):
        torch.manual_seed(0)
        for count in (0, 1, 311, 312, 1, 624, 5000, 40_001):
            for chance in (0.9, 0.0, 1.0, 1e-3):
                yield draw(torch.empty(count), chance), torch.get_rng_state()
                yield (
                    torch.rand(count % 3),
                    torch.randn(1),
                )  # these take single words, and keep a sample
        yield draw(torch.empty(50, 70).T, 0.5), draw(torch.empty(700, dtype=torch.bfloat16), 0.5)

    for ours, theirs in zip(list(masks(draw)), list(masks(torch.Tensor.bernoulli_)), strict=True):
        assert all(map(torch.equal, ours, theirs))


def test_kept_memory_is_used_again_only_when_nothing_holds_it(library):
    ones = library.kernel("ones", " -> f32[256, 256]")
    address = (first := ones()).data_ptr()
    view = first[3:].detach().numpy()
    del first
    assert ones().data_ptr() != address and view.min() == 1
    del view
    assert ones().data_ptr() == address


def test_tensors_in_kept_memory_never_overlap(library):
    chance, held = random.Random(0), {}
    for number in range(600):
        rows = chance.randint(100, 400)
        held[number] = library.empty((rows, 333), (1, rows), torch.int32).fill_(number)
        for gone in chance.sample(list(held), len(held) // 12):
            assert held.pop(gone).eq(gone).all()
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in held.values())


def test_release_frees_the_gaps_and_spares_what_is_held(library):
    tensors = [library.empty((size,), (1,), torch.uint8).fill_(7) for size in (1 << 20, 64 << 20, 1 << 20)]
    del tensors[1]
    before = psutil.Process().memory_info().rss
    library.release()
    assert before - psutil.Process().memory_info().rss > 50 << 20 and all(each.eq(7).all() for each in tensors)
