"""The fixed parts of a recorded workload's rank file. Its names are those of `flatstep.files.uses`."""

from string import Template

OF_SEVERAL_RANKS = "\ngroups: process groups by mesh axis. Each tensor is this rank's part, and comments give rank 0's."

DOCSTRING = '''\
"""The forward and backward of {name} on {target}, as ATen ops.

forward(weights, batch{more}) returns (outputs, saved). \
backward(weights, batch, saved, grad_outputs{more}) returns grads.
weights: the parameters and buffers by name; "w:cast" is autocast's cast of w. batch: the model's arguments by name.
outputs: what the model returns, by name. grad_outputs: the gradients of some of those.
grads: one gradient for each use of a weight ("w", "w#2") or of an argument ("batch:x").
A comment gives each value's dtype and shape, and its strides unless it is contiguous.{dynamic}
"""'''

TABLE = 'HALVES = json.loads(Path(__file__).with_name("{manifest}").read_bytes())["halves"]'

STEP = Template('''\
CASTS = {key.partition(":cast")[0] for key in HALVES["uses"] if ":cast" in key}


@torch.no_grad()
def step(weights, batch, grad_loss, groups):
    """The two halves in a row, with what autocast and autograd do around them in training. Do not edit."""
    weights = weights | {name + ":cast": weights[name].to(getattr(torch, HALVES["autocast"])) for name in CASTS}
    outputs, saved = forward(weights, batch$more)
    first = outputs[next(iter(HALVES["grad_outputs"]))]
    loss = first.sum() if first.dim() else first.clone()
    grad_outputs = {name: batch.get("grad:" + name, grad_loss) for name in HALVES["grad_outputs"]}
    uses, terms, grads = backward(weights, batch, saved, grad_outputs$more), {}, {}
    for key in filter(uses.__contains__, HALVES["uses"]):
        term = key.partition("#")[0] if ":cast" in key else key  # a cast's uses are added up before it is undone
        terms[term] = terms[term] + uses.pop(key) if term in terms else uses.pop(key)
    for term in list(terms):
        name, grad = term.partition("#")[0].removesuffix(":cast"), terms.pop(term)
        grad = grad.to(weights[name].dtype) if ":cast" in term else grad
        grad = grads[name] + grad if name in grads else grad
        if name in weights and grad.stride() != weights[name].stride():
            grad = grad.new_empty_strided(grad.shape, weights[name].stride()).copy_(grad)
        grads[name] = grad
    return loss, grads''')
