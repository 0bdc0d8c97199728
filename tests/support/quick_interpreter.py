"""Spares Triton's interpreter the bookkeeping that it repeats for every operation, which is about half of its time.

Every program of every kernel still runs, through Triton's own semantics and arithmetic.
"""

from dataclasses import replace

from triton.language import block_type
from triton.runtime import interpreter


def remembered(function, key):
    """Like `functools.cache`, for Triton's types, which cannot be hashed but are fully described by their names."""
    results = {}

    def look_up(*arguments):
        name = key(*arguments)
        if name not in results:
            results[name] = function(*arguments)
        return results[name]

    return look_up


def patch_the_language_once_a_launch():
    """Triton searches its whole language for functions to replace whenever a kernel calls one such as `tl.sum`."""
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_once(function):
        if function.__module__ in patched_modules:
            return None  # Only the launch, which comes first, uses the result.
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_afresh(executor, /, *arguments, **options):
        patched_modules.clear()
        return launch(executor, *arguments, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def install():
    patch_the_language_once_a_launch()
    interpreter._get_np_dtype = remembered(interpreter._get_np_dtype, lambda dtype: dtype.name)
    block_type.to_ir = remembered(block_type.to_ir, lambda block, builder: (block.name, builder))
    block_type.with_element_ty = remembered(block_type.with_element_ty, lambda block, dtype: (block.name, dtype.name))
    # Outside its debug mode, Triton works out whether each integer operation overflowed and then ignores the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
