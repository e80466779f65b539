"""Reads the flags of vllm-ascend's recipes: `python -m tests.migration.collect CHECKOUT`.

It runs nothing that it reads. Hosts become loopback, and a model becomes the name of its sizes.
"""

import json
import math
import re
import shlex
import sys
from itertools import pairwise
from pathlib import Path

import yaml

from tests.migration.published import FILE, Command

_TUTORIALS = (
    "models/DeepSeek-R1.md",
    "models/DeepSeek-V3*.md",
    "models/GLM*.md",
    "features/pd_disaggregation_mooncake_multi_node.md",
    "features/dynamic_chunked_pipeline_parallel.md",
)
_MODELS = {
    r"deepseek.v3.2": "DEEPSEEK_V32",
    r"deepseek.(v3|r1)|dsk.v3": "DEEPSEEK_V3",
    r"glm.?5\.2": "GLM_52",
    r"glm.?5": "GLM_5",
    r"glm.?4": "GLM_47",
}
_HOSTS = "--host", "--data-parallel-address", "--master-addr"
# These describe the author's machine, or would download the model.
_LOCAL = re.compile(r".*(_IFNAME|_IP|PATH|_PRELOAD|_MODELSCOPE|_VISIBLE_DEVICES)|SERVER_PORT")
_VARIABLE = re.compile(r"\$\{?(\w+)\}?")


def collect(checkout):
    for pattern in _TUTORIALS:
        for file in sorted(checkout.glob(f"docs/source/tutorials/{pattern}")):
            yield from _tutorial(file)
    for suite in ("nightly", "weekly"):
        for file in sorted(checkout.glob(f"tests/e2e/{suite}/**/*.yaml")):
            if re.search("deepseek|glm", file.name, re.I) and "V4" not in file.name:
                yield from _test_config(file, f"{suite}/{file.stem}")


def _tutorial(file):
    text = file.read_text()
    for block in re.finditer(r"```\w*\n(.*?)```", text, re.S):
        script = block[1].replace("\\\n", " ")
        if not (start := re.search(r"^ *vllm serve ", script, re.M)):
            continue
        assigned = re.findall(r"^ *(export )?(\w+)=(.*)", script[: start.start()], re.M)
        values = {name: " ".join(shlex.split(value, comments=True)) for _, name, value in assigned}
        environment = {name: values[name] for exported, name, _ in assigned if exported}
        line = re.match(r"(?:'[^']*'|[^'\n])*", script[start.end() :])[0]
        line = re.split(r" (?:2?>|\|) ?", line)[0]
        model, *flags = shlex.split(_expand(line, values | _launcher_arguments(line)))
        model = f"{file.stem}-w4a8c8" if model.startswith("<") else model
        titles = re.findall(r"^ *(?:===|#+ \d).*", text[: block.start()], re.M)
        if text[block.start() - 1] == "\n":  # Only an indented block is in a tab.
            titles = [title for title in titles if "===" not in title]
        chips = re.findall(r"A[23]|950", " ".join(_enclosing(titles)))
        chip = "950" if "dsk" in model else (chips or [_chip_by_node_size(flags)])[-1]
        source = f"tutorials/{file.stem}:{text.count(chr(10), 0, block.start()) + 1}"
        yield _command(source, model, chip, flags, environment)


def _enclosing(titles):
    """The numbered headings above a place, and its tab."""
    last = max((at for at, title in enumerate(titles) if "===" not in title), default=0)
    number = re.search(r"[\d.]+", titles[last])[0] if titles and "#" in titles[last] else ""
    above = [t for t in titles if "#" in t and number.startswith(re.search(r"[\d.]+", t)[0])]
    return above + [title for title in titles[last:] if "===" in title and "series" in title][-1:]


def _chip_by_node_size(flags):
    given = dict(pairwise(flags))
    sizes = (
        int(given.get(f"--{n}", 0)) for n in ("data-parallel-size-local", "tensor-parallel-size")
    )
    return "A2" if math.prod(sizes) == 8 else "A3"


def _launcher_arguments(line):
    """A launcher gives a template its sizes, which the transfer's settings repeat."""
    side = "prefill" if "kv_producer" in line else "decode"
    sizes = re.search(rf'"{side}": *(\{{.*?\}})', line, re.S)
    sizes = json.loads(sizes[1]) if sizes else {}
    return {"3": sizes.get("dp_size"), "4": 0, "7": sizes.get("tp_size")}


def _test_config(file, source):
    config = yaml.safe_load(file.read_text())
    chip = "A2" if "A2" in file.name else "A3"
    for case in config.get("test_cases", ()):
        flags = [_expand(str(f), {}) for f in case["server_cmd"] + case.get("server_cmd_extra", [])]
        yield _command(source, case["model"], chip, flags, case["envs"])
    for node in config.get("deployment", ()):
        _, _, model, *flags = shlex.split(_expand(node["server_cmd"].replace("\\\n", " "), {}))
        yield _command(source, model, chip, flags, node.get("envs", {}))
    for node, template in zip(config.get("config", ()), config.get("templates", ()), strict=True):
        values = {name.upper(): value for name, value in node.items()}
        values["DP_RANK"] = node["dp_rank_start"]
        flags = [_expand(str(flag), values) for flag in template["server_cmd_template"]]
        yield _command(source, config["model"], chip, flags, template["envs"])


def _expand(text, values):
    """What is left without a value is a port or a host."""
    return _VARIABLE.sub(lambda name: str(values.get(name[1], 8000)), text)


def _command(source, model, chip, flags, environment):
    sizes = next(name for pattern, name in _MODELS.items() if re.search(pattern, model, re.I))
    weights = re.search(r"w[48]a8|bf16", model, re.I)[0].upper()
    flags = [
        "127.0.0.1" if before in _HOSTS else _compact(flag)
        for before, flag in pairwise(["", *flags])
    ]
    kept = {name: str(value) for name, value in environment.items() if not _LOCAL.fullmatch(name)}
    return Command(source, sizes, weights, chip, kept, shlex.join(flags))


def _compact(flag):
    try:
        return json.dumps(json.loads(flag), separators=(",", ":")) if "{" in flag else flag
    except ValueError:
        return "".join(flag.split())


if __name__ == "__main__":
    FILE.write_text("".join(f"{command.line()}\n" for command in collect(Path(sys.argv[1]))))
