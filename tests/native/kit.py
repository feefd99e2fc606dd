import json
import re
import subprocess
import sys
from pathlib import Path

import secateur
from secateur.prune.blocks import drop_blocks, find_blocks

ROOT = Path(__file__).parents[2]


def pruned(model, macs=0.5, **options):
    return secateur.run([{"type": "prune", "budget": {"macs": macs}, **options}], model=model).model


def without_blocks(model, *prefixes):
    blocks = [block for block in find_blocks(model) if block.layers[0].startswith(prefixes)]
    assert len(blocks) >= len(prefixes)
    return drop_blocks(model, blocks)


def advised(error):
    """The `exclude` that an error gives."""
    return json.loads(re.search(r'"exclude": (\[.*?\])', str(error.value))[1])


def run_without_secateur(code, folder):
    barred = f"import sys; sys.modules['secateur'] = None; sys.path.append({str(ROOT)!r})\n"
    done = subprocess.run(
        [sys.executable, "-c", barred + code], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
