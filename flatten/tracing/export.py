"""Turn an fx graph into a `Trace`: each node's expression as text that means the same in any process."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from hashlib import sha256
from typing import Any

import torch
from torch import fx

from flatstep.errors import FlatstepError
from flatstep.files.layout import Layout
from flatten.ir.trace import Constant, Node, Trace, Value
from flatten.tracing import rng

PLACE = ("region", "backward", "line")
"""The fields of a `Node` that the recorder puts into the `meta` of an fx node."""
_NAMESPACES = {"aten": "aten", "_c10d_functional": "c10d"}
_DEFAULT_KEYWORDS = {"pin_memory": False, "layout": torch.strided}
_READS_GRAD_MODE = ("mkldnn_rnn_layer",)  # it keeps its workspace for backward only in grad mode
_HIDDEN_ALIASES = ("_unsafe_view", "wait_tensor")
_INLINE_ELEMENTS = 16
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and_": "&", "or_": "|"}
ARITHMETIC: dict[Any, str] = {getattr(operator, name): f"{{}} {sign} {{}}" for name, sign in _OPERATORS.items()}
ARITHMETIC |= {operator.neg: "-{}", torch.sym_not: "not {}", torch.sym_float: "float({})"}
ARITHMETIC |= {torch.sym_max: "max({}, {})", torch.sym_min: "min({}, {})", torch.sym_sum: "sum({})"}
ARITHMETIC[operator.pow], ARITHMETIC[math.trunc] = "pow({}, {})", "int({})"


class Exporter:
    """Exports one graph."""

    def __init__(
        self,
        module: fx.GraphModule,
        groups: Mapping[str, Any],
        inputs: Mapping[str, Iterable[str]],
        name_of: Callable[[torch.Tensor], str | None],
    ):
        """`inputs` names the graph's placeholders in order, by the kind of their nodes.

        `name_of` gives the name of a constant that the model holds as a plain tensor.
        """
        self._name_of, self.plain_tensors = name_of, dict[str, None]()
        self.large_constants: dict[str, torch.Tensor] = {}
        self._module = module
        self._axes = {group.group_name: axis for axis, group in groups.items()}
        self._placeholders: Iterator[tuple[Any, str]] = ((kind, name) for kind in inputs for name in inputs[kind])
        self._numbers: dict[fx.Node, int] = {}
        self._trace = Trace(values=[], nodes=[], regions=[], constants=[])

    def export(self, regions: list[str | None]) -> Trace:
        trace = self._trace
        trace.regions = regions
        for node in self._module.graph.nodes:
            if node.op == "placeholder":
                kind, key = next(self._placeholders)
                hint = f"grad_{key}" if kind == "grad_output" else key
                trace.nodes.append(Node(kind=kind, key=key, outputs=[self._value(node, hint)]))
            elif key := node.meta.get("weight", ""):
                trace.nodes.append(Node(kind="weight", key=key, outputs=[self._value(node, key)]))
            elif node.op == "get_attr":
                self._constant(node)
            elif node.op == "output":
                trace.loss = next((self._numbers[each] for each in node.all_input_nodes), None)
            elif node.meta.get("seed"):
                trace.grad_loss = self._value(node, "grad_loss")
            elif "gradient" in node.meta:
                inputs = [self._numbers[node.args[0]]]
                trace.nodes.append(Node(kind="grad", key=node.meta["gradient"], inputs=inputs, **_place(node)))
            elif "output" in node.meta:
                inputs = [self._numbers[node.args[0]]]
                trace.nodes.append(Node(kind="output", key=node.meta["output"], inputs=inputs, **_place(node)))
            elif node.target in ARITHMETIC:
                self._arithmetic(node)
            elif node.target is not operator.getitem and getattr(node.target, "namespace", "") != "profiler":
                self._call(node)
        return trace

    def _value(self, node: fx.Node, hint: str) -> int:
        example = node.meta.get("val")
        value = Value(hint=hint, layout=describe(example), is_dynamic=is_dynamic(example))
        if isinstance(example, torch.Tensor) and all(type(n) is int for n in (*example.shape, *example.stride())):
            value.exact = Layout.of(example)
        maker: Any = node.args[0] if node.target is operator.getitem else node
        if maker.args and _shares_memory(maker.target):
            value.base = self._numbers.get(maker.args[0])
        elif isinstance(example, torch.Tensor) and not value.is_dynamic:
            value.nbytes = example.numel() * example.itemsize
        self._numbers[node] = len(self._trace.values)
        self._trace.values.append(value)
        return self._numbers[node]

    def _constant(self, node: Any) -> None:
        tensor, line = getattr(self._module, node.target), node.meta["line"]
        if not isinstance(tensor, torch.Tensor):
            raise FlatstepError(f"{line} uses a {type(tensor).__name__} of its own, which a rank file cannot hold.")
        if isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad:
            raise FlatstepError(
                f"{line} uses a parameter of {Layout.of(tensor)} that is not in the Workload's model, "
                "and a trace would fix its value. Make it part of the model."
            )
        if tensor.layout != torch.strided:
            raise FlatstepError(f"{line} uses a sparse tensor, and only dense ones can be flattened.")
        if name := self._name_of(tensor):
            self.plain_tensors[name] = None
            self._trace.nodes.append(Node(kind="weight", key=name, outputs=[self._value(node, name)]))
            return
        device, tensor = tensor.device.type, tensor.detach().cpu()
        is_inline = 0 < tensor.numel() <= _INLINE_ELEMENTS and tensor.is_contiguous()
        if is_inline:
            text = f"torch.tensor({_literal(tensor.tolist())}, dtype={tensor.dtype}, device={_literal(device)})"
        else:
            data = tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            key = sha256(str(Layout.of(tensor)).encode() + data).hexdigest()[:12]
            self.large_constants[key] = tensor.clone()
            text = f'STORED["{key}"].to("{device}")'
        constants, constant = self._trace.constants, Constant(expression=text, is_stored=not is_inline)
        if constant not in constants:  # equal constants are one, or the layers that use them would not fold
            constants.append(constant)
        key = str(constants.index(constant))
        self._trace.nodes.append(Node(kind="constant", key=key, outputs=[self._value(node, "constant")], line=line))

    def _arithmetic(self, source: Any) -> None:
        """On numbers that Python read from tensors."""
        node = Node(kind="op", **_place(source))
        node.template = ARITHMETIC[source.target].format(*(self._argument(node, "", "n", x) for x in source.args))
        node.outputs = [self._value(source, "number")]
        self._trace.nodes.append(node)

    def _call(self, source: Any) -> None:
        op = source.target
        if not isinstance(op, torch._ops.OpOverload):
            raise FlatstepError(f"{_place(source)['line']} calls {op} on a number that depends on the data.")
        name, overload = op.__name__.split(".")
        namespace = _NAMESPACES.get(op.namespace, f"torch.ops.{op.namespace}")
        node = Node(kind="view" if op.is_view else "op", namespace=namespace, op=name, **_place(source))
        parameters = [argument.name for argument in op._schema.arguments]
        # torch drops an argument that has its default, and a rank's offset has that on rank 0 alone.
        args = (*source.args, 0) if self._axes and parameters[len(source.args) :] == ["diagonal"] else source.args
        texts = [self._argument(node, name, key, value) for key, value in zip(parameters, args, strict=False)]
        for key, value in source.kwargs.items():
            if key not in _DEFAULT_KEYWORDS or value != _DEFAULT_KEYWORDS[key]:
                texts.append(f"{key}={self._argument(node, name, key, value)}")
        function = f"{namespace}.{name}.{overload}"
        function = f"torch.enable_grad()({function})" if name in _READS_GRAD_MODE else function
        node.template = rng.template(source) or f"{function}({', '.join(texts)})"
        self._trace.nodes.append(node)

        what, expected = source.meta.get("expect", (None, None))
        guard = f"{_literal(expected)}, {_literal(node.line)}".replace("{", "{{").replace("}", "}}")
        if what == "value":
            node.template, node.is_check = f"expect({node.template}, {guard})", True
            node.is_branch, node.outcome = isinstance(expected, bool), expected is True
            return
        self._bind_outputs(node, source, hint=name.strip("_").replace("scaled_dot_product_", ""))
        if what == "shape":
            first = next(output for output in node.outputs if output is not None)
            check = f"expect(list({{v[0]}}.shape), {guard})"
            self._trace.nodes.append(Node(kind="op", is_check=True, template=check, inputs=[first], **_place(source)))

    def _bind_outputs(self, node: Node, source: Any, hint: str) -> None:
        example = source.meta.get("val")
        if not isinstance(example, tuple | list):
            node.outputs = [self._value(source, hint)] if source.target._schema.returns else []
            return
        items = {user.args[1]: user for user in source.users if user.target is operator.getitem}
        used = {index: item for index, item in items.items() if item.users or "expect" in source.meta}
        returns = source.target._schema.returns
        if len(returns) == 1 and len(used) == 1:  # one part of a split; which one may depend on the rank
            ((index, item),) = used.items()
            node.template += f"[{self._argument(node, hint, 'index', index)}]"
            node.outputs = [self._value(item, hint)]
            return
        node.unpacks = True
        for index in range(len(example)):
            role = returns[index].name if len(returns) > 1 else ""
            named = f"{hint.split('_for_')[0]}_{role}" if role else hint
            node.outputs.append(self._value(used[index], named) if index in used else None)

    def _argument(self, node: Node, op: str, key: str, value: Any) -> str:
        if isinstance(value, fx.Node):
            node.inputs.append(self._numbers[value])
            return f"{{v[{len(node.inputs) - 1}]}}"
        if isinstance(value, list | tuple) and any(isinstance(item, fx.Node) for item in value):
            return f"[{', '.join(self._argument(node, op, key, item) for item in value)}]"
        if key == "group_name":  # a group's own name is a counter, and means another group next time
            if value not in self._axes:
                raise FlatstepError(f"{node.line} calls {op} on a process group that is no axis of the target.")
            node.axis = self._axes[value]
            return f'groups["{node.axis}"].group_name'
        try:
            node.literals.append(_literal(value))
        except TypeError:
            raise FlatstepError(
                f"{node.line} passes a {type(value).__name__} to {op}, and a rank file cannot hold one."
            ) from None
        node.literal_hints.append(f"{op}_{key}")
        return f"{{c[{len(node.literals) - 1}]}}"


def _place(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in PLACE}


def is_dynamic(example: Any) -> bool:
    """Whether it is a tensor with a size that depends on the data."""
    return isinstance(example, torch.Tensor) and any(type(size) is not int for size in example.shape)


def describe(example: Any) -> str:
    if not isinstance(example, torch.Tensor):
        return {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}.get(type(example), "None")
    layout = Layout.of(example)
    if all(type(number) is int for number in (*layout.shape, *layout.strides)):
        return str(layout)
    sizes = ", ".join(str(size) if type(size) is int else "?" for size in layout.shape)
    return f"{str(Layout(layout.dtype, (), ()))[:-2]}[{sizes}]"


def _shares_memory(op: Any) -> bool:
    returns = op._schema.returns if isinstance(op, torch._ops.OpOverload) else []
    return bool(returns) and (returns[0].alias_info is not None or op.__name__.startswith(_HIDDEN_ALIASES))


def _literal(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, complex):
        return f"complex({_literal(value.real)}, {_literal(value.imag)})"
    if isinstance(value, torch.device):
        return f'"{value.type}"'  # with no index: each rank has set its own device
    if isinstance(value, str):
        return repr(value) if '"' in value else f'"{repr(value)[1:-1]}"'
    if value is None or isinstance(value, bool | int | float | torch.dtype | torch.layout | torch.memory_format):
        return repr(value)
    raise TypeError(value)
