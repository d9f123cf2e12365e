"""Fine-tunes a sentence encoder on padded text, with and without `patch(model, unpad=True)`.

The encoder learns to match the first half of a passage with its second half. The default model is
downloaded once (90 MB).
"""

import argparse
import copy
import sys
from pathlib import Path

import torch
import transformers

from examples.finetune.task import Task, make_pairs
from examples.text import read_or_exit

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FEWEST_PAIRS = 10


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m examples.finetune", description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="a name on the hub, or a folder (default: %(default)s)")
    add("--text", type=Path, help="a text file (default: Python's own manual)")
    add("--steps", type=int, default=30, help="(default: %(default)s)")
    add("--batch", type=int, help="pairs in a step (default: GPU 128, CPU 16, simulator 8)")
    add("--no-dropout", action="store_true", help="then the two losses agree at every step")
    add(
        "--simulate",
        action="store_true",
        help="do not train, but check one step's gradients on the simulated H100 and A100",
    )
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, but is {options.steps}")
    if options.batch is not None and options.batch < 2:
        parser.error(f"--batch must be at least 2, to have a wrong match, but is {options.batch}")
    pairs = make_pairs(read_or_exit(parser, options.text))
    if len(pairs) < FEWEST_PAIRS:
        parser.error(f"the text must give at least {FEWEST_PAIRS} passages, but gives {len(pairs)}")
    try:
        stock = transformers.AutoModel.from_pretrained(options.model, dtype=torch.float32)
        task = Task(transformers.AutoTokenizer.from_pretrained(options.model), pairs)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load the model {options.model}: {error}")

    # The simulator must be enabled before torch_ext is imported.
    if options.simulate:
        from tests import simulator

        simulator.enable()
    import torch_ext
    from examples.finetune import simulated, training

    patched = copy.deepcopy(stock)
    report = torch_ext.patch(patched, unpad=True)
    print(report)
    if not report.patched:
        sys.exit("Nothing was patched, so there is nothing to compare.")
    if options.simulate:
        simulated.check_gradients(stock, patched, task, options.batch)
    else:
        training.train(stock, patched, task, options.steps, options.batch, not options.no_dropout)


if __name__ == "__main__":
    main()
