"""What is asked of a release when it is pinned, and of every later commit in the same way."""

import math

import torch

BATCHES = (1, 3)


def outputs(module, input_size):
    """A module's outputs for fixed inputs, as an array for each batch size and output."""
    found = {}
    for batch in BATCHES:
        ramp = torch.arange(batch * math.prod(input_size), dtype=torch.float64)
        with torch.no_grad():
            output = module(ramp.square().sin().float().reshape(batch, *input_size))
        named = output if isinstance(output, dict) else {"output": output}
        found |= {f"{name} at batch {batch}": value.numpy() for name, value in named.items()}
    return found


def answers(http):
    """Every list and record of the key's project, by its path."""
    found = {}

    def read_list(path):
        found[path], more = [], True
        while more:
            query = {"after": found[path][-1]["id"]} if found[path] else {}
            page = http.get(path, params=query).raise_for_status().json()
            found[path] += page["data"]
            more = page["has_more"]
        return [item["id"] for item in found[path]]

    for kind in ("models", "datasets", "jobs"):
        for id in read_list(f"/v1/{kind}"):
            path = f"/v1/{kind}/{id}"
            found[path] = http.get(path).raise_for_status().json()
            if kind == "jobs":
                for part in ("events", "metrics", "checkpoints"):
                    read_list(f"{path}/{part}")
                table = http.get(f"{path}/metrics.csv").raise_for_status()
                found[f"{path}/metrics.csv"] = table.text
    return found
