"""The KL divergence of INT4 decoders from their float model: ours, and other tools' at the same block size.

    python -m benchmarks.int4 FOLDER [OURS.onnx...] [--peers PYTHON] [--peer NAME]

FOLDER has model/ as Optimum exports it, and calib.txt and test.txt with a paragraph a line. The peers' models
are kept in its int4/, and made only if they are not there.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy.special import log_softmax
from tokenizers import Tokenizer

from calibrant.system.settings import Settings
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.simulation import Simulation
from calibrant_workers.graph.files import load_model

PEERS = ("ONNX Runtime", "NNCF", "Model Optimizer")
PARAGRAPHS, TOKENS = 12, 128


def prompts(folder, split, most=None):
    """A prompt for each line, with empty caches."""
    tokenizer = Tokenizer.from_file(str(folder / "model/tokenizer.json")).compile()
    inputs = load_model(folder / "model/model.onnx").graph.inputs
    for line in (folder / f"{split}.txt").read_text("utf-8").splitlines():
        ids = np.int64([tokenizer.encode(line).ids[:most]])
        known = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(ids.size)[None],
        }
        yield {
            each.name: known[each.name]
            if each.name in known
            else np.zeros((1, each.shape[1], 0, each.shape[3]), each.dtype.numpy())
            for each in inputs
        }


def log_probabilities(model, feeds, scratch):
    batches = [ReferenceBatch(each, 1, outputs={"logits": None}) for each in feeds]
    runs = Simulation(load_model(model), Settings(device="cpu"), scratch).run(batches)
    return np.concatenate([log_softmax(np.float32(outputs["logits"][0, :-1]), -1) for _, outputs in runs])


def peer_model(python, name, folder, scratch):
    if not (path := folder / "int4" / f"{name}.onnx").exists():
        path.parent.mkdir(exist_ok=True)
        for number, feeds in enumerate(prompts(folder, "calib")):
            np.savez(scratch / f"{number:03d}.npz", **feeds)
        script = Path(__file__).with_name("int4_peers.py")
        subprocess.run([python, script, name, folder / "model/model.onnx", scratch, path], check=True)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("ours", type=Path, nargs="*")
    parser.add_argument("--peers", type=Path, help="the Python of an environment made from peers.txt")
    parser.add_argument("--peer", choices=PEERS, action="append", help="only this one; may be repeated")
    args = parser.parse_args()
    feeds = list(prompts(args.folder, "test", TOKENS))[:PARAGRAPHS]
    following = np.concatenate([each["input_ids"][0, 1:] for each in feeds])
    with tempfile.TemporaryDirectory() as name:
        scratch, names = Path(name), (args.peer or PEERS) if args.peers else ()
        models = [*args.ours, *(peer_model(args.peers, each, args.folder, scratch) for each in names)]
        truth = log_probabilities(source := args.folder / "model/model.onnx", feeds, scratch)
        for model in (source, *models):
            got = truth if model is source else log_probabilities(model, feeds, scratch)
            divergence = (np.exp(truth) * (truth - got)).sum(-1).mean()
            perplexity = np.exp(-got[np.arange(len(got)), following].mean())
            print(f"{model.name}: KL divergence {divergence:.4f}, perplexity {perplexity:.2f}", flush=True)


if __name__ == "__main__":
    main()
