"""Checks and times a folder of programs with fewer checks than `stitch bench --quick`, to spare GPU time.

    python benchmarks/brief_suite.py FOLDER results.json --mode as-is --tf32

Builds are not tuned. Each must meet the Verifier's numeric rule on two draws at full size, and is then timed
beside the peers in the usual rounds. The library runs in the judge's process and nothing else is checked, so
this suits only stitch's own code. The file of results has the form of `stitch bench`'s.
"""

import argparse
import gc
import os
import tempfile
import time
from concurrent.futures import as_completed
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stitch.agents.store import own_sources_key
from stitch.agents.summary import plan_details
from stitch.bench import child
from stitch.bench.results import Entry, Results
from stitch.bench.suite import find_programs
from stitch.codegen.host import source_files, write_files
from stitch.frontend.capture import Capture, capture, key_of
from stitch.frontend.program import ProgramOptions, load_program
from stitch.planning.planner import make_plan
from stitch.profile.machine import planning_machine
from stitch.runtime.extension import Extension
from stitch.runtime.manifest import describe
from stitch.runtime.module import CompiledModule
from stitch.toolchain.cache import key_of as hash_of
from stitch.toolchain.library import compile_library
from stitch.verify import structure
from stitch.verify.clock import time_calls
from stitch.verify.draws import InputDraws
from stitch.verify.numerics import Finding
from stitch.verify.oracle import Oracle, Values, calls_to_pool
from stitch.verify.peer_turns import sharing_unless_compiling, turns_for_benchmarks
from stitch.verify.peers import Peers
from stitch.verify.randomness import Randomness
from stitch.verify.reference import Reference
from stitch.verify.rivals import seats_to_judge
from stitch.verify.rounds import interleave
from stitch.verify.timing import PEER_TURN_SECONDS, QUICK, figures_of_rounds
from stitch.verify.weights import WeightSets
from stitch.workers.executors import Job, LocalExecutor
from stitch.workers.turns import lock_path, turn

_failed_peers: dict[str, str] = {}


def results_of(extension: Extension, captured: Capture, sources: Values) -> list[torch.Tensor]:
    """The outputs, and then what each updated input or weight holds."""
    graph = captured.graph
    inputs = {
        x.name: sources[x.name].clone() if x.name in graph.mutations else sources[x.name]
        for x in graph.inputs
    }
    extension.reset()
    outputs = extension.run(list(inputs.values()), [sources[x.name] for x in graph.draws])
    extension.check()
    state = extension.state()
    return [
        *outputs,
        *(inputs[x] if x in inputs else state[key_of(graph[x])].clone() for x in graph.mutations),
    ]


def worst_finding(extension: Extension, captured: Capture, device: torch.device) -> Finding:
    """Ends with the given weights set."""
    graph, reference, random = captured.graph, Reference.of(captured), Randomness(device, time.time_ns())
    labels = {f"result {k}": x for k, x in enumerate((*graph.outputs, *graph.mutations.values()))}
    oracle = Oracle(graph, structure.computed_nodes(graph), labels, random, reference.run_eager)
    draws, sizes = InputDraws(graph, captured.inputs, random), graph.example_sizes

    def judged(draw: str, weights: str) -> Finding:
        chosen, calls = WeightSets(reference, device, time.time_ns()).get(weights, sizes), []
        extension.set_weights(chosen.by_key)
        while not calls or len(calls) < calls_to_pool(calls[0][0]):
            sources = chosen.values | draws.draw("fresh" if calls else draw, sizes) | draws.hidden(sizes)
            results = results_of(extension, captured, sources)
            calls.append((oracle.expect(sources, sizes), dict(zip(labels, results, strict=True))))
        return oracle.judge(calls).finding

    return max(judged("signed", "he-scaled"), judged("given", "given"), key=lambda found: found.margin)


def timed(extension: Extension, captured: Capture, peers: Peers, device: torch.device) -> dict[str, object]:
    call = partial(CompiledModule(extension), *captured.program.args, **captured.program.kwargs)
    prepared = peers.prepare(max_autotune=False)
    sides = [lambda calls: time_calls(call, calls, device)[0]]
    sides += [partial(peers.time_round, name) for name in prepared["ready"]]
    own, *others = interleave(
        lambda turns: [sides[side](calls) for side, calls in turns],
        len(sides),
        PEER_TURN_SECONDS,
        QUICK.seconds,
    )
    figures = figures_of_rounds(own, others, prepared)
    return {name: value for name, value in figures.items() if name in Entry.model_fields}


def measure(path: Path, options: ProgramOptions) -> dict[str, object]:
    device, began = torch.empty(0, device=options.device).device, time.monotonic()
    with turn(device, alone=False):
        machine, program = planning_machine(device), load_program(path, options)
    captured = capture(program)
    plan = make_plan(captured.graph, machine)
    with tempfile.TemporaryDirectory() as scratch:
        src = write_files(source_files(plan), Path(scratch))
        library = compile_library(src, None, machine.arch, "gpu" if device.type == "cuda" else "host")
    found = {"seconds": time.monotonic() - began, "ignores_inputs": plan_details(plan, {})["ignores_inputs"]}
    with sharing_unless_compiling(lock_path(device)) as turns, turns_for_benchmarks(turns, "shared"):
        peers = Peers(program, program.precision, bool(captured.graph.mutations), device)
        peers.warm(max_autotune=False)
        torch.cuda.empty_cache()
    with closing(seats_to_judge(captured.graph, device)) as seats:
        seats.take(wait=True)
        manifest = describe(captured.graph, captured.signature, machine.arch)
        with turn(device, alone=False), torch.no_grad():
            extension = Extension(library.path, manifest, device)
            finding = worst_finding(extension, captured, device)
            torch.cuda.empty_cache()
        found |= {"verdict": "fail", "reason": finding.words} if finding.fails else {"verdict": "pass"}
        with turn(device, alone=True), torch.no_grad():
            found |= {} if finding.fails else timed(extension, captured, peers, device)
        extension.close()
        del peers, extension
        gc.collect()
        torch.cuda.empty_cache()
    return found | {"margin": min(finding.margin, 1e30), "floor_us": plan.floor_us}


def outcome(payload: dict[str, Any]) -> dict[str, object]:
    found = measure(Path(payload["path"]), ProgramOptions.model_validate(payload["options"]))
    _failed_peers.update(found.get("failed_peers", {}))
    return found


def clean_up(payload: dict[str, Any]) -> bool:
    """A capture that failed can leave PyTorch's generator unusable."""
    torch.compiler.reset()
    return child.clean_up(payload) and not _failed_peers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--mode", choices=["eval", "as-is"], default="eval")
    parser.add_argument("--tf32", action="store_true", default=None)
    parser.add_argument("--jobs", type=int, default=8)
    arguments = parser.parse_args()
    options, results = (
        ProgramOptions(mode=arguments.mode, tf32=arguments.tf32),
        Results.read(arguments.results),
    )
    on_gpu = options.device == "cuda"
    common = {"stitch": own_sources_key(), "level": "gpu" if on_gpu else "host", "verdict": "error"}
    conditions = f"{torch.cuda.get_device_name() if on_gpu else 'the CPU'}, budget 0 s, two draws"
    threads = max(1, len(os.sched_getaffinity(0)) // arguments.jobs)
    with closing(LocalExecutor(arguments.jobs)) as executor:
        blanks = {}
        for name, path in find_programs(arguments.folder, []).items():
            source = hash_of(path.read_bytes(), options.model_dump_json(exclude={"device"}))
            if (stored := results.find(source, conditions)) is None or stored.verdict == "error":
                payload = {"path": str(path.absolute()), "options": options.model_dump(mode="json")}
                job = Job("brief_suite:outcome", payload, threads=threads, clean_up="brief_suite:clean_up")
                blanks[executor.submit(job)] = common | {
                    "name": name,
                    "source": source,
                    "conditions": conditions,
                }
        for future in as_completed(blanks):
            found = {"reason": str(lost)} if (lost := future.exception()) else future.result()
            results.put(entry := Entry.model_validate(blanks[future] | found))
            results.write(arguments.results)
            print(entry.name, entry.verdict, f"{entry.speedup:.2f}×" if entry.speedup else entry.reason)


if __name__ == "__main__":
    main()
