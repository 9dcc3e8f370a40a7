"""Which layers a short step leaves out, and the file that does so."""

import pytest

from flatstep.files.layer_loops import skippable_layers, without_layers

FILE = """
def block(weights, layer, seen):
    seen.append(weights[layer + "w"])

def step(weights, seen):
    for i in range(5):
        layer = f"a.{i}."
        block(weights, layer, seen)
    for layer in ["x.", "y.", "z."]:
        block(weights, layer, seen)
    block(weights, "a.4.", seen)
    for i in reversed(range(1, 4)):
        layer = f"a.{i}."
        block(weights, layer, seen)
"""


class Names(dict):
    def __missing__(self, key):
        return key


def test_each_loop_keeps_its_lowest_layer_and_so_does_each_call_outside():
    assert skippable_layers(FILE) == ("a.2.", "a.3.", "y.", "z.")


def test_the_short_step_keeps_the_order_and_the_line_numbers():
    scope, seen = {}, []
    exec(compile(without_layers(FILE.encode(), skippable_layers(FILE)), "file", "exec"), scope)
    scope["step"](Names(), seen)
    assert seen == ["a.0.w", "a.1.w", "a.4.w", "x.w", "a.4.w", "a.1.w"]
    assert scope["step"].__code__.co_firstlineno == 5


@pytest.mark.parametrize("key", ['f"{layer}w"', 'layer + "up." + "w"'])
def test_a_prefix_may_make_keys_in_any_way(key):
    assert skippable_layers(FILE.replace('layer + "w"', key)) == skippable_layers(FILE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('weights[layer + "w"]', "layer.endswith('3.')"),
        ('weights[layer + "w"]', "weights[layer[-2:]]"),
        ("def block(weights, layer, seen)", "def block(weights, prefix, seen)"),
        (
            'layer = f"a.{i}."\n        block(weights, layer, seen)',
            'layer = f"a.{i}."\n        block(weights, layer, i)',
        ),
        ("def step", "def step("),
    ],
)
def test_nothing_is_left_out_where_layers_may_be_told_apart(old, new):
    assert skippable_layers(FILE.replace(old, new, 1)) == ()


def test_a_vast_loop_is_not_unrolled():
    assert skippable_layers(FILE.replace("range(5)", "range(1000000000000)")) == ("a.2.", "a.3.", "y.", "z.")
