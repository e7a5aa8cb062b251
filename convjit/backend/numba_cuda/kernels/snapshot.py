"""A kernel's record in registers."""

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import lower_builtin, type_callable


def snapshot(record):
    """A private copy, whose fields are each read once. The original's would be read at every use."""
    return record


@type_callable(snapshot)
def _type(_context):
    return lambda record: record


@lower_builtin(snapshot, types.Record)
def _lower(_context, builder, signature, arguments):
    # Assigning a record would move single bytes.
    words = ir.ArrayType(ir.IntType(32), signature.return_type.size // 4)
    copy = cgutils.alloca_once(builder, words)
    builder.store(builder.load(builder.bitcast(arguments[0], words.as_pointer())), copy)
    return builder.bitcast(copy, arguments[0].type)
