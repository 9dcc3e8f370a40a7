"""Read the calls of a recording of format 1, which pickled three classes of flatstep."""

import pickle
from types import SimpleNamespace
from typing import Any


class _Fields(tuple[Any, ...]):
    def __new__(cls, *fields: Any) -> "_Fields":
        return super().__new__(cls, fields)


class _Attributes(SimpleNamespace):
    pass


_CLASSES = {
    ("flatten.eager.recorded", "RecordedCall"): _Attributes,
    ("flatten.eager.parts", "Skeleton"): _Attributes,
    ("flatten.ir.layout", "Layout"): _Fields,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _CLASSES.get((module, name)) or super().find_class(module, name)


PICKLE_MODULE = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler)


def as_data(call: Any, batches: Any) -> dict[str, Any]:
    """What `PICKLE_MODULE` has read, as today's format has it."""
    names = ("texts", "device_type", "autocast", "grad_outputs", "output_names")
    arguments = {"arguments": call.arguments._value, "slots": call.arguments._slots}
    texts = call.texts.items()  # the first format has these two facts only in a tensor's description
    arguments["differentiable_arguments"] = [name for name, text in texts if text.endswith(" that requires grad")]
    arguments["arguments_on_host"] = [name for name, text in texts if " on cpu" in text]
    return {name: getattr(call, name) for name in names} | arguments | {"batches": batches, "left_behind": []}
