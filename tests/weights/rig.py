"""Opens a checkpoint and reads all its matrices, with no executor."""

from ferrule.models import build_program
from ferrule.program.parameters import Vector, Weight
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.config import read_config
from ferrule.weights.floats import to_float32
from ferrule.weights.forms import Coded
from ferrule.weights.schemes import read_scheme


def open_checkpoint(folder, quantization="auto", dtype="float32"):
    config = read_config(folder)
    program = build_program(config, dtype)
    return program, Checkpoint(folder, program, read_scheme(folder, config, quantization))


def all_matrices(program, checkpoint):
    for weight in program.weights:
        if isinstance(weight, Weight):
            yield checkpoint.matrix(weight)
        elif not isinstance(weight, Vector):
            yield from checkpoint.matrices(weight)


def all_parts(program, checkpoint):
    return [part for matrix in all_matrices(program, checkpoint) for part in matrix.parts]


def values(part):
    return part.expand() if isinstance(part, Coded) else to_float32(part)
