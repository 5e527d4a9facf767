"""Rewriting a traced function so that a CPU runs its ops on one thread, and prepares only those it reaches.

By default TensorFlow inlines every call, turns every branch and loop into ops of one graph, optimises all of
that before the first answer, and then passes each op between threads. Its single-threaded executor does none
of this, and a large op still uses every core. But under it an `If` or a call waits for another thread of the
pool, for ever if all are waiting. Only `While` stays on its thread. So a call becomes a loop of one turn, and
each branch a loop of one turn or none.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.eager.context import context
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction

from keras_transformer.engines.tensorflow.parts import for_any_size

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BRANCHES, _LOOPS = ("If", "StatelessIf"), ("While", "StatelessWhile")
_BOOL, _HANDLES = tf.bool.as_datatype_enum, {tf.resource.as_datatype_enum, tf.variant.as_datatype_enum}
_UNOPTIMISED = tf.compat.v1.ConfigProto(
    graph_options={"rewrite_options": {"disable_meta_optimizer": True}}
).SerializeToString()


class _Unsupported(Exception):
    """A user's layer has control flow that no loop can stand for."""


class _Registered(AtomicFunction):
    """A function that the runtime knows for as long as this object lives."""

    def __init__(self, definition: FunctionDef, gradient: "_Registered | None" = None) -> None:
        context().add_function_def(definition)
        super().__init__(definition.signature.name, context(), None)
        self._grad_func = gradient

    @property
    def graph(self) -> Any:
        raise AttributeError  # Saving would otherwise rebuild every op in Python, to note its shape.


def on_one_thread(function: Callable) -> Callable:
    """Like `traced`. On a GPU, TensorFlow runs the function in its usual way."""
    plain = tf.function(function, autograph=False)

    @cache
    def rewritten(concrete: Any) -> list[_Registered]:
        """The last two are the functions to call, on a GPU and on a CPU."""
        library = _Library(concrete.graph.as_graph_def().library.function)
        try:
            for on_cpu in (False, True):
                library.add_entry(concrete.function_def, on_cpu)
        except _Unsupported:
            return []
        # Grappler spends seconds on unfolding nested functions, unless they have a gradient.
        blank = _Registered(FunctionDef(signature={"name": "no_gradient"}))
        return [blank, *(_Registered(one, blank) for one in library.written.values())]

    def call(*arguments: Any) -> Any:
        concrete = for_any_size(plain, arguments)
        if not (functions := rewritten(concrete)):
            return concrete(*arguments)
        given = [*tf.nest.flatten(arguments), *concrete.captured_inputs]
        types = [output.dtype for output in concrete.outputs]
        run = partial(tf.raw_ops.StatefulPartitionedCall, args=given, Tout=types)
        on_gpu, on_cpu = (partial(run, f=one.name.decode()) for one in functions[-2:])
        on_cpu = partial(on_cpu, executor_type="SINGLE_THREADED_EXECUTOR", config_proto=_UNOPTIMISED)
        if tf.executing_eagerly():
            found = on_cpu()
        else:
            for one in functions:
                tf.compat.v1.get_default_graph()._add_function_recursive(one)  # noqa: SLF001
            found = tf.cond(tf.raw_ops.DeviceIndex(device_names=["GPU"]) < 1, on_gpu, on_cpu)
        for output, declared in zip(found, concrete.outputs, strict=True):
            output.set_shape(declared.shape)
        return tf.nest.pack_sequence_as(concrete.structured_outputs, list(found))

    return call


class _Library:
    """Rewrites functions. Each new one is named after its content, so equal ones are stored once."""

    def __init__(self, functions: Sequence[FunctionDef]) -> None:
        self._given = {function.signature.name: function for function in functions}
        self.written: dict[str, FunctionDef] = {}
        self._rewritten = cache(self._rewrite)

    def add_entry(self, root: FunctionDef, on_cpu: bool) -> None:
        """A GPU needs the loops lowered, since they mix its ops with those on strings."""
        self._given[root.signature.name], (inputs, outputs) = root, _types(root)
        nodes = self._call("root", root.signature.name, list(map(_argument, range(len(inputs)))))
        nodes[-1].attr["_lower_using_switch_merge"].b = not on_cpu
        results = [f"root:output:{index}" for index in range(len(outputs))]
        self.add(inputs, outputs, nodes, results, _noinline=AttrValue(b=True))

    def _rewrite(self, name: str, as_turn: bool) -> str:
        """A turn takes a blank for each result, a flag and the arguments. It gives the results and False."""
        function = self._given[name]
        inputs, outputs = _types(function)
        first = len(outputs) + 1 if as_turn else 0
        arguments = [_argument(first + index) for index in range(len(inputs))]
        nodes, results, effects = _tidied(function, arguments)
        nodes = [new for node in nodes for new in self._with_loops_only(node)]
        if as_turn:
            inputs = outputs = [*outputs, _BOOL, *inputs]
            nodes.append(_constant("turn/again", _BOOL))
            results += ["turn/again:output:0", *arguments]
        return self.add(inputs, outputs, nodes, results, effects)

    def _with_loops_only(self, node: NodeDef) -> list[NodeDef]:
        name, given = node.name, list(node.input)
        if node.op in _CALLS:
            return self._call(name, node.attr["f"].func.name, given)
        if node.op in _LOOPS:
            condition, body = (self._rewritten(node.attr[key].func.name, False) for key in ("cond", "body"))
            loop = self._loop(name, condition, body, given)
            loop.attr["parallel_iterations"].i = node.attr["parallel_iterations"].i or 10
            return [loop]
        if node.op in _BRANCHES and node.attr["Tcond"].type == _BOOL:
            then, otherwise = (node.attr[key].func.name for key in ("then_branch", "else_branch"))
            flag, *given = given
            arguments = [_argument(index) for index in range(len(_types(self._given[otherwise])[0]))]
            nodes, results, _ = _tidied(self._given[otherwise], arguments)
            if nodes:  # Many such branches only pass their arguments on, and need no loop.
                unless = _node(f"{name}/unless", "LogicalNot", [flag])
                nodes = [unless, *self._call(f"{name}/else", otherwise, given, f"{name}/unless:y:0")]
                results = [f"{name}/else:output:{index}" for index in range(len(results))]
            else:
                results = [given[arguments.index(result)] for result in results]
            return [*nodes, self._turn(name, then, [*results, flag, *given])]
        if node.op in self._given or any(one.func.name or one.list.func for one in node.attr.values()):
            raise _Unsupported
        return [node]

    def _call(self, name: str, function: str, given: list[str], flag: str = "") -> list[NodeDef]:
        """Nodes of which the last has the function's results, if the `flag` is set or there is none."""
        outputs = _types(self._given[function])[1]
        if _HANDLES & set(outputs):
            raise _Unsupported
        constants = [_constant(f"{name}/blank{kind}", kind) for kind in sorted(set(outputs))]
        if not flag:
            constants.append(_constant(f"{name}/once", _BOOL, bool_val=[True]))
        state = [*(f"{name}/blank{kind}:output:0" for kind in outputs), flag or f"{name}/once:output:0"]
        return [*constants, self._turn(name, function, [*state, *given])]

    def _turn(self, name: str, function: str, state: list[str]) -> NodeDef:
        body, flag = self._rewritten(function, True), len(_types(self._given[function])[1])
        condition = self.add(_types(self.written[body])[0], [_BOOL], [], [_argument(flag)])
        return self._loop(name, condition, body, state)

    def _loop(self, name: str, condition: str, body: str, state: list[str]) -> NodeDef:
        types = _types(self.written[body])[0]
        loop = _node(name, "While", state, cond=_reference(condition), body=_reference(body))
        loop.attr["T"].list.type.extend(types)
        loop.attr["output_shapes"].list.shape.extend([tf.TensorShape(None).as_proto()] * len(types))
        loop.attr["_lower_using_switch_merge"].b = True  # This counts only if the loop around it is lowered.
        return loop

    def add(
        self,
        inputs: list[int],
        outputs: list[int],
        nodes: list[NodeDef],
        results: list[str],
        effects: Sequence[str] = (),
        **attrs: AttrValue,
    ) -> str:
        # Loading copies the library many times, and a short name needs no memory of its own.
        names = {node.name: f"n{index}" for index, node in enumerate(nodes)}
        renamed = partial(re.compile(r"[^^:]+").sub, lambda name: names.get(name[0], name[0]), count=1)
        for node in nodes:
            node.name, node.input[:] = names[node.name], [renamed(one) for one in node.input]
        returned = {f"out{index}": renamed(result) for index, result in enumerate(results)}
        effects = [names[name] for name in effects]
        signature = {
            "input_arg": [{"name": _argument(index), "type": kind} for index, kind in enumerate(inputs)],
            "output_arg": [{"name": f"out{index}", "type": kind} for index, kind in enumerate(outputs)],
            "control_output": effects,
            "is_stateful": True,
        }
        attrs["_tf_data_function"] = AttrValue(b=True)  # Grappler leaves such a function as it is.
        control = dict(zip(effects, effects, strict=True))
        new = FunctionDef(signature=signature, node_def=nodes, ret=returned, control_ret=control, attr=attrs)
        new.signature.name = "f" + hashlib.sha256(new.SerializeToString(deterministic=True)).hexdigest()[:14]
        self.written[new.signature.name] = new
        return new.signature.name


def _tidied(function: FunctionDef, arguments: list[str]) -> tuple[list[NodeDef], list[str], list[str]]:
    """The nodes without copies, repeated constants and unused ops; the results; and the ops with effects."""
    by_name, constants = {node.name: node for node in function.node_def}, dict[bytes, str]()
    same = dict(zip((one.name for one in function.signature.input_arg), arguments, strict=True))
    results = [function.ret[one.name] for one in function.signature.output_arg]
    for node in function.node_def:
        output = f"{node.name}:output:0"
        # A result's copy also waits for the effects, as the function does anyway.
        if node.op == "Identity" and (len(node.input) == 1 or output in results):
            same[output] = same.get(node.input[0], node.input[0])
        elif node.op == "Const" and not node.input:
            same[output] = constants.setdefault(node.attr["value"].SerializeToString(), output)
    results = [same.get(result, result) for result in results]
    effects = sorted(name for name in function.control_ret.values() if by_name[name].op != "ReadVariableOp")

    kept, needed = {}, [*results, *effects]
    while needed:
        if node := by_name.pop(needed.pop().lstrip("^").partition(":")[0], None):
            attrs = {key: value for key, value in node.attr.items() if not key.startswith("_")}
            kept[node.name] = _node(node.name, node.op, (same.get(one, one) for one in node.input), **attrs)
            needed += kept[node.name].input
    return [kept[node.name] for node in function.node_def if node.name in kept], results, effects


def _types(function: FunctionDef) -> tuple[list[int], list[int]]:
    signature = function.signature
    return [one.type for one in signature.input_arg], [one.type for one in signature.output_arg]


def _argument(index: int) -> str:
    return f"arg{index}"


def _reference(function: str) -> AttrValue:
    return AttrValue(func={"name": function})


def _node(name: str, op: str, inputs: Any, **attrs: AttrValue) -> NodeDef:
    return NodeDef(name=name, op=op, input=inputs, attr=attrs)


def _constant(name: str, kind: int, **values: list) -> NodeDef:
    """A scalar, by default zero."""
    value = AttrValue(tensor={"dtype": kind, **values})
    return _node(name, "Const", [], dtype=AttrValue(type=kind), value=value)
