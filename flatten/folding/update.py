"""The optimizer's step in a baseline: the ops that torch runs, in its order."""

from flatstep.files.update import Update

_HEAD = '''\
def update(groups):
    """{algorithm}'s step, in place. A group has the optimizer's options, and the lists {lists}."""
    for group in groups:
'''

_ADAM = """\
        lr, (beta1, beta2), decay = group["lr"], group["betas"], group["weight_decay"]
        for n, (param, grad) in enumerate(zip(group["params"], group["grads"])):
            first, second, count = group["exp_avg"][n], group["exp_avg_sq"][n], group["step"][n].add_(1).item()
            if group["maximize"]:
                grad = grad.neg()
            if decay and group["decoupled_weight_decay"]:
                param.mul_(1 - lr * decay)
            elif decay:
                grad = grad.add(param, alpha=decay)
            first.lerp_(grad, 1 - beta1)
            second.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
            if group["amsgrad"]:
                second = torch.maximum(group["max_exp_avg_sq"][n], second, out=group["max_exp_avg_sq"][n])
            divisor = second.sqrt().div_((1 - beta2**count) ** 0.5).add_(group["eps"])
            param.addcdiv_(first, divisor, value=-(lr / (1 - beta1**count)))"""

_ADAM_FOREACH = """\
        lr, (beta1, beta2), decay = group["lr"], group["betas"], group["weight_decay"]
        params, grads, firsts, seconds = group["params"], group["grads"], group["exp_avg"], group["exp_avg_sq"]
        torch._foreach_add_(group["step"], torch.ones((), device="cpu"), alpha=1)
        counts = [count.item() for count in group["step"]]
        if group["maximize"]:
            grads = torch._foreach_neg(grads)
        if decay and group["decoupled_weight_decay"]:
            torch._foreach_mul_(params, 1 - lr * decay)
        elif decay:
            grads = torch._foreach_add(grads, params, alpha=decay)
        torch._foreach_lerp_(firsts, grads, 1 - beta1)
        torch._foreach_mul_(seconds, beta2)
        torch._foreach_addcmul_(seconds, grads, grads, 1 - beta2)
        del grads
        if group["amsgrad"]:
            torch._foreach_maximum_(group["max_exp_avg_sq"], seconds)
            seconds = group["max_exp_avg_sq"]
        divisors = torch._foreach_sqrt(seconds)
        torch._foreach_div_(divisors, [(1 - beta2**count) ** 0.5 for count in counts])
        torch._foreach_add_(divisors, group["eps"])
        torch._foreach_addcdiv_(params, firsts, divisors, [-(lr / (1 - beta1**count)) for count in counts])
        del divisors"""

_SGD = """\
        momentum = group["momentum"]
        for n, (param, grad) in enumerate(zip(group["params"], group["grads"])):
            if group["maximize"]:
                grad = grad.neg()
            if group["weight_decay"]:
                grad = grad.add(param, alpha=group["weight_decay"])
            if momentum:
                first = group["momentum_buffer"][n].mul_(momentum).add_(grad, alpha=1 - group["dampening"])
                grad = grad.add(first, alpha=momentum) if group["nesterov"] else first
            param.add_(grad, alpha=-group["lr"])"""

_SGD_FOREACH = """\
        params, grads, momentum = group["params"], group["grads"], group["momentum"]
        if group["maximize"]:
            grads = torch._foreach_neg(grads)
        if group["weight_decay"]:
            grads = torch._foreach_add(grads, params, alpha=group["weight_decay"])
        if momentum:
            firsts = group["momentum_buffer"]
            torch._foreach_mul_(firsts, momentum)
            torch._foreach_add_(firsts, grads, alpha=1 - group["dampening"])
            if group["nesterov"]:
                torch._foreach_add_(grads, firsts, alpha=momentum)  # these may be the script's own gradients
            else:
                grads = firsts
        torch._foreach_add_(params, grads, alpha=-group["lr"])"""


def print_update(update: Update) -> str:
    keys = dict.fromkeys(key for group in update.groups for key in update.state_keys(group))
    lists = ["params", "grads", *keys, *(["step"] if update.counts_steps else [])]
    head = _HEAD.format(algorithm=update.algorithm, lists=", ".join(f'"{key}"' for key in lists))
    return head + print_group_update(update)


def print_group_update(update: Update) -> str:
    """The body of the loop over the groups."""
    loop, foreach = (_SGD, _SGD_FOREACH) if update.algorithm == "SGD" else (_ADAM, _ADAM_FOREACH)
    return foreach if update.foreach else loop
