"""Run the matmuls of the weights' gradients on a side stream, beside the rest of the backward pass.

The side stream allocates no tensor, and each function joins it before it returns. So memory comes from one pool as
before, and what runs between the functions, such as fsdp's reduction, need not know of the stream.
"""

import ast
from collections.abc import Sequence

from agent.compiler import NotApplicable
from agent.compiler.program import Function, Program, Statement
from agent.compiler.roles import Role, Roles

_START = "start_on_side_stream"
_DEFINITIONS = f'''\
side_stream = torch.cuda.Stream()


def {_START}(matmul, a, b):
    """Returns the product and an event. Keep `a` and `b`, and leave the product alone, until the event's wait."""
    product = a.new_empty(*a.shape[:-1], b.shape[-1])  # made here, so that it can take an activation's memory
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        matmul(a, b, out=product)
    return product, side_stream.record_event()'''

_MOVED = ("mm", "bmm")
_MATMULS = (*_MOVED, "addmm", "baddbmm", "_grouped_mm")


def rewrite(program: Program, most_in_flight: int = 2) -> str:
    """The inputs of `most_in_flight` matmuls live longer than before, which bounds what the peak can grow by."""
    if program.device_type != "cuda":
        raise NotApplicable("it is for CUDA")
    if not isinstance(most_in_flight, int) or most_in_flight < 1:
        raise NotApplicable("most_in_flight must be a number from 1 up")
    is_defined = _START in program.definitions
    if not is_defined and not program.namespace.keys().isdisjoint(("side_stream", _START)):
        raise NotApplicable("the file has a side_stream of its own")
    backward = [each for each in program.functions if "grads" in (argument.arg for argument in each.node.args.args)]
    changed = [each for each in backward if _Overlap(program, each, most_in_flight).apply()]
    if changed and not is_defined:
        program.insert_before(changed[0].node, _DEFINITIONS)
    return program.render()


class _Overlap:
    """Of one function."""

    def __init__(self, program: Program, function: Function, most_in_flight: int) -> None:
        self._names, self._function, self._most_in_flight = program.names, function, most_in_flight
        self._roles, self._users = Roles(program, function), function.users()

    def apply(self) -> bool:
        """Whether there was anything to overlap."""
        products = list(filter(self._is_weight_gradient, self._function.statements))
        while products:
            order, joins = self._plan(products)
            idle = next((each for each in products if not self._has_company(each, products, order, joins)), None)
            if not idle:
                self._print(order, joins)
                return True
            products.remove(idle)
        return False

    def _is_weight_gradient(self, statement: Statement) -> bool:
        """A product that only becomes a gradient. That of a tied weight is returned, perhaps after a cast."""
        if self._roles.op_name(statement) not in _MOVED or not (statement.target and _operands(statement)):
            return False
        for user in self._descendants(statement):
            role, name = self._roles[user], self._roles.op_name(user)
            if role is Role.WORK and name != "_to_copy":
                if name in _MATMULS or any(each.returns for each in self._descendants(user)):
                    return False
            elif role not in (Role.LIGHT, Role.STORE, Role.WORK) and not user.returns:
                return False
        return self._roles[statement] is Role.WORK

    def _descendants(self, statement: Statement) -> set[Statement]:
        found, pending = set[Statement](), [statement]
        while pending:
            users = {user for name in pending.pop().writes for user in self._users[name]} - found
            found |= users
            pending += users
        return found

    def _plan(self, products: Sequence[Statement]) -> tuple[list[Statement], dict[Statement, list[Statement]]]:
        """The new order, in which each new and empty statement joins some of the products."""
        order: list[Statement] = []
        joins: dict[Statement, list[Statement]] = {}
        after = {product: self._descendants(product) for product in products}
        unstarted, in_flight, postponed = list[Statement](), list[Statement](), list[Statement]()

        def must_wait(statement: Statement) -> bool:
            return any(statement in after[product] for product in (*unstarted, *in_flight))

        def join(count: int) -> None:
            order.append(wait := Statement(""))
            joins[wait], in_flight[:] = in_flight[:count], in_flight[count:]
            order.extend(each for each in postponed if not must_wait(each))
            postponed[:] = filter(must_wait, postponed)

        def start() -> None:
            while unstarted:
                if len(in_flight) == self._most_in_flight:
                    join(min(len(unstarted), len(in_flight)))
                order.append(unstarted[0])
                in_flight.append(unstarted.pop(0))

        for statement in self._function.statements:
            role = self._roles[statement]
            if role is not Role.BARRIER and must_wait(statement):
                postponed.append(statement)
                continue
            # Two matmuls would only share the card. So a product starts after the matmul of its input's gradient,
            # and runs beside the kernels that follow, which wait for memory.
            is_matmul = role is Role.WORK and self._roles.op_name(statement) in _MATMULS
            if role not in (Role.LIGHT, Role.STORE) and not is_matmul:
                start()
            if role is Role.BARRIER and in_flight:
                join(len(in_flight))
            (unstarted if statement in products else order).append(statement)
            if is_matmul and statement not in products:
                start()
        start()
        if in_flight:
            join(len(in_flight))
        return order, joins

    def _has_company(
        self,
        product: Statement,
        products: Sequence[Statement],
        order: list[Statement],
        joins: dict[Statement, list[Statement]],
    ) -> bool:
        """Whether the main stream has work of its own before it waits for the product."""
        wait = next(wait for wait, joined in joins.items() if product in joined)
        between = (each for each in order[order.index(product) : order.index(wait)] if each not in joins)
        return any(self._roles[each] not in (Role.LIGHT, Role.STORE) and each not in products for each in between)

    def _print(self, order: list[Statement], joins: dict[Statement, list[Statement]]) -> None:
        for wait, joined in joins.items():
            event = self._names.new(f"{joined[-1].target}_done")  # the last one's covers those before it
            wait.keeps = tuple(name for product in joined for name in _operands(product))
            wait.set_code(f"{event}.wait()")
            self._function.released.add(event)
            for product in joined:
                arguments = ", ".join([f"torch.{self._roles.op_name(product)}", *_operands(product)])
                product.set_code(f"{product.target}, {event if product is joined[-1] else '_'} = {_START}({arguments})")
        self._function.statements = order


def _operands(product: Statement) -> list[str]:
    match product.node:
        case ast.Assign(_, ast.Call(_, [ast.Name(a), ast.Name(b)], [])):
            return [a, b]
    return []
