"""Every budget, with its reason. `make budgets ARGS=-v` shows the figures beside them.

At 3 TB/s an H100 can issue about 10 instructions for each byte that it moves, so a row kernel that
stays well under that is bound by memory. The counted limits lie about 5% above today's figures.
"""

import torch

import torch_ext
from tests.budgets import attention, grouped, lstm, rows
from tests.budgets.kinds import Code, Counts

CODE: list[Code] = []
COUNTS: list[Counts] = []

# Row kernels

WIDE_ACCESSES = (r"LDG.*\.128", r"STG.*\.128")
NARROW_ACCESSES = (r"LDG.*\.U16", r"STG.*\.U16")
ALIGNED, INTERLEAVED = r".*RowKind\)1", r".*RowKind\)2"
ELEMENTWISE = "One pack to a thread, so only many resident threads keep enough loads in flight."
ROW_GROUP = "A row group has up to 512 threads, and needs shared memory only for its reductions."
NORM_BACKWARD = "A row group has up to 512 threads. Shared memory holds dgamma and HiFloat8 codes."

CODE += [
    Code(
        kernel=r"^(swiglu|dropout_add|dequantise|rms_norm|residual_norm|softmax|lstm_cell)\w*<double",
        registers=168,
        shared_bytes=9216,
        stack_bytes=32,
        spill_bytes=40,
        why="fp64 is there to check gradients, and may spill a little.",
    ),
    Code(kernel="^swiglu_forward", registers=40, has=WIDE_ACCESSES, why=ELEMENTWISE),
    Code(kernel="^(swiglu_backward|dropout_add)", registers=48, has=WIDE_ACCESSES, why=ELEMENTWISE),
    Code(
        kernel="^dequantise",
        registers=40,
        shared_bytes=1024,
        has=(r"LDG.*\.64", r"STG.*\.128"),
        why="As any elementwise kernel, with a table of the 256 values.",
    ),
    Code(
        kernel="^lstm_cell",
        registers=104,
        has=WIDE_ACCESSES,
        why="A thread holds four gates and the cell of eight units. A step never fills a GPU.",
    ),
    Code(
        kernel="^rms_norm_forward", registers=64, shared_bytes=64, has=WIDE_ACCESSES, why=ROW_GROUP
    ),
    Code(
        kernel="^residual_norm_forward",
        registers=96,
        shared_bytes=64,
        has=WIDE_ACCESSES,
        why=ROW_GROUP,
    ),
    *(
        Code(
            kernel=f"^softmax_dropout_forward{kind}",
            architectures=range(75, 100),
            registers=80,
            shared_bytes=128,
            has=accesses,
            why="A thread loads only 64 bytes, so six blocks must be resident to keep memory busy.",
        )
        for kind, accesses in [(ALIGNED, WIDE_ACCESSES), (INTERLEAVED, NARROW_ACCESSES)]
    ),
    *(
        Code(kernel=f"^softmax{kind}", registers=128, shared_bytes=128, has=accesses, why=ROW_GROUP)
        for kind, accesses in [(INTERLEAVED, NARROW_ACCESSES), ("", WIDE_ACCESSES)]
    ),
    Code(
        kernel="^(rms|residual)_norm_backward",
        registers=128,
        shared_bytes=4864,
        has=WIDE_ACCESSES,
        why=NORM_BACKWARD,
    ),
]


def row_kernel(kernel, work, why, *cases, **limits):
    """Each case is the work's arguments and a limit on instructions."""
    backward = {"backward": True} if kernel.endswith("backward") else {}
    return [
        Counts(kernel=kernel, work=work, of=of | backward, why=why, instructions=most, **limits)
        for of, most in cases
    ]


FLOAT = {"dtype": torch.float32}
FLOAT_RESIDUAL = {"residual_type": torch.float32}
CAUSAL = {"cols": 1024, "causal": True}
NO_TIME_TO_SPARE = "Rows of an odd length move element by element, and 197 take the time of 256."

COUNTS += [
    *row_kernel(
        "swiglu_forward",
        rows.swiglu,
        "6 bytes an element leave time for 60 instructions.",
        ({}, 24.3),
        (FLOAT, 22.2),
        ({"packed": True}, 25.4),
    ),
    *row_kernel(
        "swiglu_backward",
        rows.swiglu,
        "10 bytes an element leave time for 100 instructions.",
        ({}, 36),
        (FLOAT, 32.7),
        ({"packed": True}, 37),
    ),
    *row_kernel(
        "rms_norm_forward",
        rows.rms_norm,
        "4 bytes leave time for 40 instructions. Each row reads gamma once, from the cache.",
        ({"cols": 128}, 11.5),
        ({"cols": 1025}, 38.2),
        ({"cols": 7168}, 12.3),
        ({"cols": 16384}, 12.3),
        ({"cols": 8192} | FLOAT, 15.3),
        other_traffic=0.51,
    ),
    *row_kernel(
        "rms_norm_backward",
        rows.rms_norm,
        "6 bytes leave time for 60. Each row reads gamma twice, and each CTA writes a partial.",
        ({"cols": 128}, 29.7),
        ({"cols": 1025}, 60),
        ({"cols": 7168}, 24.8),
        ({"cols": 16384}, 24.6),
        ({"cols": 8192} | FLOAT, 25.7),
        other_traffic=0.8,
    ),
    *row_kernel(
        "rms_norm_backward_quantised",
        rows.rms_norm_backward_quant,
        "5 bytes leave time for 50. Each row reads gamma twice, and each CTA writes a partial.",
        ({"cols": 128}, 39.4),
        ({"cols": 4096}, 34.7),
        ({"cols": 4096, "to": torch.float8_e4m3fn}, 33.9),
        other_traffic=1.05,
    ),
    *row_kernel(
        "rms_norm_backward_quantised",
        rows.rms_norm_backward_quant,
        "The same 50. HiFloat8 is looked up in a table, in whose banks random values meet.",
        ({"cols": 4096, "to": torch_ext.hifloat8}, 48.8),
        other_traffic=1.05,
        bank_conflicts=20,
    ),
    *row_kernel(
        "rms_norm_backward_quantised",
        rows.rms_norm_backward_quant,
        "The same 50. A row's own scale takes a third sweep.",
        ({"cols": 4096, "rowwise": True}, 46.5),
        other_traffic=1.45,
    ),
    *row_kernel(
        "dequantise",
        rows.dequantize,
        "3 bytes leave time for 30. Random codes meet in the table's banks.",
        ({}, 18.4),
        bank_conflicts=70,
    ),
    *row_kernel(
        "softmax_dropout_forward",
        rows.softmax_dropout,
        "4 bytes leave time for 40 instructions. The mask and the key come from the cache.",
        ({"cols": 128}, 32.7),
        ({"cols": 512}, 33),
        ({"cols": 16384}, 34.3),
        ({"cols": 8192} | FLOAT, 44),
        other_traffic=0.33,
    ),
    *row_kernel(
        "softmax_dropout_backward",
        rows.softmax_dropout,
        "6 bytes leave time for 60 instructions. The mask and the key come from the cache.",
        ({"cols": 128}, 39.5),
        ({"cols": 512}, 39.6),
        ({"cols": 16384}, 40.4),
        ({"cols": 8192} | FLOAT, 49.2),
        other_traffic=0.26,
    ),
    *row_kernel(
        "softmax_dropout_forward",
        rows.softmax_dropout,
        "3 bytes leave time for 30 instructions. The diagonal is read in whole packs.",
        (CAUSAL, 29.2),
        traffic=1.005,
        other_traffic=0.09,
    ),
    *row_kernel(
        "softmax_dropout_backward",
        rows.softmax_dropout,
        "4 bytes leave time for 40 instructions. The diagonal is read in whole packs.",
        (CAUSAL, 36),
        traffic=1.005,
        other_traffic=0.13,
    ),
    *row_kernel(
        "softmax_dropout_forward",
        rows.softmax_dropout,
        NO_TIME_TO_SPARE,
        ({"cols": 197}, 62.3),
        other_traffic=0.35,
    ),
    *row_kernel(
        "softmax_dropout_backward",
        rows.softmax_dropout,
        NO_TIME_TO_SPARE,
        ({"cols": 197}, 77.8),
        other_traffic=0.29,
    ),
    *row_kernel(
        "residual_norm_forward",
        rows.residual_norm,
        "8 bytes leave time for 80, and 14 for 140. Each row reads its weights, from the cache.",
        ({"cols": 768}, 48),
        ({"cols": 768, "p": 0}, 38.4),
        ({"cols": 4096, "is_layer_norm": False}, 33.5),
        ({"cols": 768} | FLOAT_RESIDUAL, 64.7),
        other_traffic=0.65,
    ),
    *row_kernel(
        "residual_norm_backward",
        rows.residual_norm,
        "8 to 18 bytes leave time for 80 or more. Gamma, twice, and the partials are the rest.",
        ({"cols": 768}, 70.7),
        ({"cols": 768, "p": 0}, 51.6),
        ({"cols": 4096, "is_layer_norm": False}, 50.6),
        ({"cols": 768} | FLOAT_RESIDUAL, 79.4),
        other_traffic=0.66,
    ),
    *(
        Counts(
            kernel=f"residual_norm_{which}",
            work=rows.residual_norm,
            of={"cols": 771, "backward": which == "backward"},
            why="Rows of an odd length move element by element, which leaves no time to spare.",
            instructions=instructions,
            other_traffic=0.61,
        )
        for which, instructions in [("forward", 92.8), ("backward", 107)]
    ),
    *row_kernel(
        "residual_norm_forward",
        rows.norm_and_residual,
        "4 bytes leave time for 40. The result, gamma and beta are the other traffic.",
        ({"tensors": 1}, 22),
        other_traffic=3.05,
    ),
    *row_kernel(
        "residual_norm_backward",
        rows.norm_and_residual,
        "8 bytes leave time for 80. dy, gamma twice and the partials are the other traffic.",
        ({"tensors": 3}, 43.2),
        other_traffic=1.2,
    ),
    *row_kernel(
        "dropout_add",
        rows.norm_and_residual,
        "6 bytes leave time for 60. It runs in place on the block's result; the key is the rest.",
        ({"tensors": 3}, 31.8),
        other_traffic=0.17,
    ),
]

# Attention

CODE += [
    Code(
        kernel=r"^attention_\w+_wgmma",
        architectures=[90],
        registers=168,
        has=["HGMMA", "UTMALDG", "USETMAXREG", r"STG.*\.128"],
        lacks=["HMMA"],
        why="Three warpgroups fill an SM's registers, and then hand most of them to the consumers.",
    ),
    Code(kernel=r"^attention_\w+_wgmma", registers=8, why="Off Hopper it is only a trap."),
    Code(
        kernel=r"^attention_\w+_mma",
        registers=255,
        has=["HMMA", r"LDGSTS.*\.128", "LDSM", r"STG.*\.128"],
        why="Eight warps have an SM's registers to themselves.",
    ),
    Code(kernel="^attention_block_masks", registers=32, why="Many threads hide its small loads."),
    Code(
        kernel="^attention_(plan|check_offsets)",
        registers=32,
        shared_bytes=8,
        why="One CTA of 1,024 threads.",
    ),
    Code(
        kernel="^attention_query_terms",
        registers=40,
        has=WIDE_ACCESSES,
        why="Bound by memory, so it needs many resident threads.",
    ),
    Code(
        kernel="^attention_grad_query",
        registers=104,
        has=[r"STG.*\.128"],
        why="A thread has its whole part of 16 rows in flight.",
    ),
]

PER_SCORE = (
    "At head size 64 an H100's tensor cores leave 8 issue slots for a score forward, and 20 "
    "backward; ptxas folds about a third of this PTX. An operand is read again, from L2, for each "
    "tile of the other. The fp32 accumulator of dQ is backward's other traffic."
)


def attention_pass(gpu, backward, head_size, p, instructions, traffic, other_traffic):
    return Counts(
        kernel=r"^attention_\w+mma",
        work=attention.core,
        of={"backward": backward, "head_size": head_size, "p": p},
        gpu=gpu,
        instructions=instructions,
        traffic=traffic,
        other_traffic=other_traffic,
        why=PER_SCORE,
    )


COUNTS += [
    attention_pass("h100", False, 64, 0.0, 9.6, 2.5, 0.02),
    attention_pass("h100", False, 64, 0.1, 18.9, 2.5, 0.05),
    attention_pass("h100", False, 128, 0.0, 11.1, 2.5, 0.01),
    attention_pass("h100", True, 64, 0.0, 17.6, 2, 1.45),
    attention_pass("h100", True, 64, 0.1, 29, 2, 1.45),
    attention_pass("h100", True, 128, 0.0, 21.1, 2, 1.4),
    attention_pass("a100", False, 64, 0.0, 13.9, 2.5, 0.02),
    attention_pass("a100", False, 64, 0.1, 23.5, 2.5, 0.04),
    attention_pass("a100", False, 128, 0.0, 24, 2.5, 0.01),
    attention_pass("a100", True, 64, 0.0, 29.2, 2, 1.45),
    attention_pass("a100", True, 64, 0.1, 41, 2, 1.6),
    attention_pass("a100", True, 128, 0.0, 54.4, 3.34, 2.8),
    *(
        Counts(
            kernel=r"^attention_\w+mma",
            work=attention.packed,
            of={"backward": backward},
            gpu=gpu,
            instructions=instructions,
            traffic=traffic,
            other_traffic=other_traffic,
            why="A packed sequence has the instructions and the traffic of a padded one, above. "
            "Besides, each thread that needs a work tile's item reads it, from the cache.",
        )
        for gpu, backward, instructions, traffic, other_traffic in [
            ("h100", False, 18.9, 2.5, 0.055),
            ("h100", True, 29, 2, 1.45),
            ("a100", False, 23.5, 2.5, 0.125),
            ("a100", True, 41, 2, 1.76),
        ]
    ),
    Counts(
        kernel="^attention_backward",
        work=attention.learned_bias,
        instructions=53,
        traffic=2,
        other_traffic=5.5,
        why="Besides, each score reads its bias, and is added once to the fp32 gradient of that.",
    ),
    Counts(
        kernel="^attention_block_masks",
        work=attention.block_masks,
        instructions=25,
        other_traffic=0.0003,
        why="It reads a mask once for all the heads that share it.",
    ),
]


# Grouped matmul

CODE += [
    Code(
        kernel="^grouped_plan",
        registers=40,
        shared_bytes=16,
        why="One CTA of 1,024 threads.",
    ),
    Code(
        kernel="^grouped_wgmma",
        architectures=[90],
        registers=168,
        has=("HGMMA", "UTMALDG", "USETMAXREG"),
        lacks=("HMMA", "CALL"),
        why="Three warpgroups share 65,536 registers, and a call would serialise the wgmma.",
    ),
    Code(
        kernel="^grouped_mma_sync",
        architectures=range(80, 130),
        registers=255,
        has=(r"HMMA\.16816", r"LDGSTS.*\.128", r"LDSM.*\.4", r"STG.*\.128"),
        why="Two CTAs of four warps. A thread has 128 accumulators and two slices of operands.",
    ),
    Code(
        kernel="^grouped_(wgmma|mma_sync)",
        architectures=[number for number in range(75, 130) if number != 90],
        registers=8,
        why="Where the instructions do not exist, the kernel only traps.",
    ),
]
GROUPED = "Each tile reads its operands once, with little besides mma in its main loop."
COUNTS += [
    Counts(
        kernel="^grouped_",
        work=grouped.forward,
        of={"transposed": transposed},
        gpu=gpu,
        instructions=instructions,
        traffic=traffic,
        other_traffic=m_tiles,
        why=f"{GROUPED} The list of M tiles is the other traffic.",
    )
    for gpu, instructions, traffic, m_tiles in [
        ("h100", 10.4, 2.1, 0.005),
        ("a100", 29.5, 2.5, 0.017),
    ]
    for transposed in (False, True)
]
COUNTS += [
    Counts(
        kernel="^grouped_",
        work=grouped.add,
        of={"offset": offset},
        gpu=gpu,
        instructions=instructions,
        other_traffic=operands,
        why=f"{GROUPED} Each element of grad is added to once.",
    )
    for gpu, offset, instructions, operands in [
        ("h100", 0, 10.3, 3.4),
        ("h100", 1, 13.2, 3.4),
        ("a100", 0, 31.6, 4.1),
    ]
]


# LSTM

PERSISTENT_OPCODES = {
    "has": ("HMMA", r"LDG.*\.128\.STRONG\.GPU", "MEMBAR.*GPU"),
    "lacks": ("MEMBAR.SC", r"LD\.", r"ST\."),  # no full fence, and no generic address
}

CODE += [
    Code(kernel="^lstm_persistent", architectures=[75], registers=24, why="It only traps."),
    Code(
        kernel="^lstm_persistent.*, 8>",
        registers=128,
        why="Two blocks share a multiprocessor. The message is read past L1, 16 bytes at a time.",
        **PERSISTENT_OPCODES,
    ),
    Code(
        kernel="^lstm_persistent",
        registers=255,
        why="A block has a multiprocessor to itself, and keeps up to 32 loads a thread in flight.",
        **PERSISTENT_OPCODES,
    ),
]

COUNTS += [
    Counts(
        kernel="^lstm_persistent",
        work=lstm.one_slice,
        of={"batch": batch, "backward": backward},
        why="W_hh is read once, and a step has three barriers and no mma on padding. The other "
        "traffic is the history, and the message, which each of 16 blocks reads from L2.",
        instructions=instructions,
        other_traffic=other_traffic,
        opcodes={"mma": 16, "bar": 48 / batch},
    )
    for batch, backward, instructions, other_traffic in [
        (8, False, 515, 4.2),
        (16, False, 347, 7.45),
        (32, False, 290, 12.3),
        (8, True, 442, 9.25),
        (16, True, 328, 16.6),
        (32, True, 256, 27.6),
    ]
]
