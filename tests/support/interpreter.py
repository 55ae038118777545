"""Starts Triton's interpreter, without the overheads that would take most of the suite's time."""

import dataclasses
import os


def start():
    # Triton reads it while it is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.language import core
    from triton.runtime import interpreter

    _keep_large_arguments_whole(interpreter)
    _keep_comparisons_boolean(interpreter)
    _patch_once_a_launch(interpreter.InterpretedFunction)
    _remember_types(interpreter, core)
    if hasattr(interpreter, "interpreter_semantic"):
        _remember_promotions(interpreter.interpreter_semantic, core)
    # These checks assert only in debug builds, and triple the cost of all index arithmetic.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _keep_large_arguments_whole(interpreter):
    """It types an argument between 2^31 and 2^32 as 64 bits but holds it in 32, so a store would write half a word."""

    def convert_whole(argument, convert=interpreter._implicit_cvt):
        converted = convert(argument)
        if isinstance(argument, int) and converted.dtype.primitive_bitwidth == 64:
            converted.handle.data = converted.handle.data.astype("int64")
        return converted

    interpreter._implicit_cvt = convert_whole


def _keep_comparisons_boolean(interpreter):
    """It spreads a comparison of two scalars in their own type, which Triton 3.9 refuses as a mask."""
    builder = interpreter.InterpreterBuilder

    def splat(self, kind, scalar, spread=builder.create_splat):
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, interpreter.tl.int1)
        return spread(self, kind, scalar)

    builder.create_splat = splat


def _patch_once_a_launch(function):
    """Triton patches its language again at every inner call."""
    patched, launch, call = set(), function.run, function.__call__

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call_patched(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    function.run, function.__call__ = launch_afresh, call_patched


def _remember_types(interpreter, core):
    """Every operation builds its result's type and shape afresh. Each is now built once, by Triton's own code."""
    numpy_types, blocks, tensors = {}, {}, {}

    def numpy_type(kind, find=interpreter._get_np_dtype):
        name = kind.scalar.name
        return numpy_types[name] if name in numpy_types else numpy_types.setdefault(name, find(kind))

    def new_block(self, element_ty, shape, build=core.block_type.__init__):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in blocks:
            build(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def new_tensor(self, handle, type, build=core.tensor.__init__):
        if type.name not in tensors:
            build(self, handle, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    interpreter._get_np_dtype, core.block_type.__init__, core.tensor.__init__ = numpy_type, new_block, new_tensor


def _remember_promotions(semantic, core):
    """Where Triton left an operation's tensors as they were, it would again, and make the same of a plain number."""
    promote, known = semantic.binary_op_type_checking_impl, {}

    def kind_of(operand):
        return operand.type.name if type(operand) is core.tensor else (type(operand), repr(operand))

    def remembering(left, right, *flags, **named):
        key = kind_of(left), kind_of(right), flags, *named.items()
        if (made := known.get(key)) is not None:
            return left if made[0] is None else made[0], right if made[1] is None else made[1]
        promoted = promote(left, right, *flags, **named)
        pairs = list(zip((left, right), promoted, strict=True))
        if all(after is before or type(before) in (bool, int, float) for before, after in pairs):
            if len(known) > 4096:
                known.clear()
            known[key] = [None if after is before else after for before, after in pairs]
        return promoted

    semantic.binary_op_type_checking_impl = remembering
