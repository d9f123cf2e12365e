"""Keeps true the docs' list of the instruction forms that rest on the manual alone."""

import re
from collections import defaultdict

from tests import simulator
from tests.conformance import library_kernels, triton_checks
from tests.conformance.cutlass_gemms import GEMMS
from tests.simulator.build import ROOT

PAGE = ROOT / "docs" / "simulator.md"
HEADER = "| Instruction | Forms that rest on the manual alone |\n|---|---|\n"

_OPCODE = re.compile(r"(?:^|[{};])\s*(?:@\S+\s+)?([a-z][\w.:]*\w)(?=[\s;])", re.MULTILINE)
# Cache hints, and words that only spell out a default.
_NO_EFFECT = re.compile(r"\.(nc|ca|cg|cs|wb|uni|tile|L[12]::\w+)\b|::cta")


def form_of(opcode):
    """Leaves out what the simulator does not tell apart."""
    if opcode.startswith("mbarrier.arrive"):
        opcode = opcode.replace(".release.cta", "")  # its default ordering
    opcode = re.sub(r"m64n\d+", "m64nN", _NO_EFFECT.sub("", opcode))
    if re.match(r"(ld|st|mov|selp)\.", opcode):
        return re.sub(r"\.[uf](?=\d+$)", ".b", opcode)
    return opcode


def key_of(form):
    """Only in cvt and mma does the order of the modifiers mean anything."""
    return form if re.match("cvt|mma|wgmma", form) else tuple(sorted(form.split(".")))


def opcodes_in(ptx):
    """Comments go first, and calls' arguments, which stand on lines of their own."""
    return set(_OPCODE.findall(re.sub(r"//.*|\([^()]*\)", "", ptx)))


def product_forms():
    texts = set()
    for gpu in simulator.GPUS:
        with simulator.using(gpu):
            texts.update(simulator.ptx(name) for name in simulator.kernels() if "torch_ext" in name)
    return {form_of(opcode) for text in texts for opcode in opcodes_in(text)}


def table_of(forms):
    rows = defaultdict(list)
    for form in sorted(forms):
        mnemonic, _, modifiers = form.partition(".")
        rows[mnemonic].append(f"`.{modifiers}`" if modifiers else "plain")
    return HEADER + "".join(f"| `{name}` | {' '.join(row)} |\n" for name, row in rows.items())


def test_every_form_is_covered_or_listed():
    checks = [*(gemm.check for gemm in GEMMS.values()), *library_kernels.CHECKS]
    with simulator.record() as run:
        assert all(check() for check in checks)
        for check in triton_checks.CHECKS:
            check()
    covered = {key_of(form_of(opcode)) for opcode in run.instructions}
    table = table_of(form for form in product_forms() if key_of(form) not in covered)
    listed = re.search(f"{re.escape(HEADER)}(\\|.*\n)*", PAGE.read_text())[0]
    assert listed == table, f"the table in {PAGE.name} should read:\n\n{table}"


def test_the_scan_finds_every_instruction_that_runs():
    gemm = GEMMS["sm90_cluster"]
    with simulator.record() as run:
        gemm.check()
    assert opcodes_in(gemm.ptx()) >= run.instructions.keys()
