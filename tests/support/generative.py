"""Tiny generative models with random weights, in folders as Optimum exports them."""

import json

import numpy as np
import onnx
import soundfile

from tests.support.models import normal, parse_model, run_model, write_model

WORDS = ["[UNK]", "<s>", "</s>", "<|en|>", "<|de|>", *(a + b for a in "bdfgklmnp" for b in "aiu")]
WIDTH, CONTEXT, FRAMES, BINS, RATE = 32, 24, 100, 16, 16_000
_CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "two": np.int64(2),
    "heads": [1],
    "low": np.float32(-1e4),
}


def _matrices(*names):
    return {name: normal(WIDTH, WIDTH, seed=sum(name.encode()), scale=0.2) for name in names}


def _attention(name, query, key, value, masked=""):
    return f"""{name}_keys = Transpose<perm=[0,1,3,2]>({key})  {name}_raw = MatMul({query}, {name}_keys)
        {name}_scores = {f"Where({masked}, {name}_raw, low)" if masked else f"Identity({name}_raw)"}
        {name}_shares = Softmax<axis=-1>({name}_scores)  {name}_all = MatMul({name}_shares, {value})
        {name} = Squeeze({name}_all, heads)"""


def _project(name, source, matrix):
    return f"{name}_flat = MatMul({source}, {matrix})  {name} = Unsqueeze({name}_flat, heads)"


def decoder(*, past=True, cross=False, masks=False):
    """One layer with one head. With `cross` it reads an encoder, and counts its positions by itself."""
    side = "0.decoder" if cross else "0"
    inputs, outputs = ["int64[batch_size,T] input_ids"], [f"float[batch_size,T,{len(WORDS)}] logits"]
    inputs += ["int64[batch_size,S] encoder_attention_mask"] * masks
    inputs += [] if cross else ["int64[batch_size,A] attention_mask", "int64[batch_size,T] position_ids"]
    body = """ids_shape = Shape(input_ids)  count = Gather(ids_shape, one)"""
    body += (
        f' past_shape = Shape("past_key_values.{side}.key")  first = Gather(past_shape, two)'
        if past
        else " first = Identity(zero)"
    )
    body += f""" end = Add(first, count)  own = Range(first, end, one)  every = Range(zero, end, one)
        column = Unsqueeze(own, heads)  causal = LessOrEqual(every, column)
        words = Gather(table, input_ids)  places = Gather(positions, {"own" if cross else "position_ids"})
        x = Add(words, places)  {_project("q", "x", "wq")}"""
    if not cross:
        body += " kept = Cast<to=9>(attention_mask)  rows = Unsqueeze(kept, both)  seen = And(causal, rows)"
    for kind in ("key", "value"):
        before, after = f'"past_key_values.{side}.{kind}"', f'"present.{side}.{kind}"'
        body += f" {_project(kind, 'x', f'w{kind}')} {after} = "
        body += f"Concat<axis=2>({before}, {kind})" if past else f"Identity({kind})"
        inputs += [f"float[batch_size,1,P,{WIDTH}] {before}"] * past
        outputs.append(f"float[batch_size,1,A,{WIDTH}] {after}")
    caches = (f'"present.{side}.{kind}"' for kind in ("key", "value"))
    body += f" {_attention('told', 'q', *caches, 'causal' if cross else 'seen')}  y = Add(x, told)"
    if cross:
        caches = [
            f'"{"past_key_values" if past else "present"}.0.encoder.{kind}"' for kind in ("key", "value")
        ]
        (inputs if past else outputs).extend(f"float[batch_size,1,S,{WIDTH}] {each}" for each in caches)
        inputs += [] if past else [f"float[batch_size,S,{WIDTH}] encoder_hidden_states"]
        for name, matrix in () if past else zip(caches, ("ck", "cv"), strict=True):
            body += f" {_project(f'{matrix}_own', 'encoder_hidden_states', matrix)}"
            body += f" {name} = Identity({matrix}_own)"
        body += " kept = Cast<to=9>(encoder_attention_mask)  rows = Unsqueeze(kept, both)" * masks
        body += f" {_project('cq', 'y', 'wc')} {_attention('heard', 'cq', *caches, 'rows' * masks)}"
    body += f" z = {'Add(y, heard)' if cross else 'Identity(y)'}  logits = MatMul(z, head)"
    weights = _matrices("wq", "wkey", "wvalue", "wc", "ck", "cv") | _CONSTANTS | {"both": [1, 2]}
    weights |= {"table": normal(len(WORDS), WIDTH), "positions": normal(CONTEXT, WIDTH, seed=1)}
    weights["head"] = normal(WIDTH, len(WORDS), seed=2, scale=0.3)
    used = {name: each for name, each in weights.items() if f" {name}" in body or f"({name}" in body}
    return parse_model(f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}", **used)


def logits_of(model, ids):
    empty = {f"past_key_values.0.{kind}": np.zeros((1, 1, 0, WIDTH), "f4") for kind in ("key", "value")}
    ids = np.array([ids])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    return run_model(model, **feeds, **empty)[0][0]


def encoder(*, of_text=False):
    if of_text:
        inputs, length = "int64[batch_size,S] input_ids, int64[batch_size,S] attention_mask", "S"
        body = "words = Gather(first, input_ids)  kept = Cast<to=1>(attention_mask)"
        body += " rows = Unsqueeze(kept, last)"
        body, weights = f"{body}  x = Mul(words, rows)", {"first": normal(len(WORDS), WIDTH), "last": [2]}
    else:
        inputs, length = f"float[batch_size,{BINS},{FRAMES}] input_features", FRAMES
        body = "frames = Transpose<perm=[0,2,1]>(input_features)  x = MatMul(frames, first)"
        weights = {"first": normal(BINS, WIDTH)}
    graph = f"""g ({inputs}) => (float[batch_size,{length},{WIDTH}] last_hidden_state) {{
        {body}  y = Tanh(x)  last_hidden_state = MatMul(y, second) }}"""
    return parse_model(graph, **weights | _matrices("second"))


def merged(prompt, step):
    """Both under an If, as Optimum joins them."""
    inputs = {each.name: each for model in (prompt, step) for each in model.graph.input}
    weights = {each.name: each for model in (prompt, step) for each in model.graph.initializer}
    nothing = onnx.numpy_helper.from_array(np.zeros((0, 1, 1, WIDTH), "f4"))
    given = {each.name for each in step.graph.output}
    outputs = list(prompt.graph.output)
    blanks = [
        onnx.helper.make_node("Constant", [], [o.name], value=nothing) for o in outputs if o.name not in given
    ]
    branches = {
        "then_branch": onnx.helper.make_graph([*step.graph.node, *blanks], "step", [], outputs),
        "else_branch": onnx.helper.make_graph(prompt.graph.node, "prompt", [], outputs),
    }
    node = onnx.helper.make_node("If", ["use_cache_branch"], [each.name for each in outputs], **branches)
    switch = onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    graph = onnx.helper.make_graph([node], "merged", [*inputs.values(), switch], outputs, weights.values())
    return onnx.helper.make_model(graph, ir_version=9, opset_imports=prompt.opset_import)


def write_folder(folder, graphs, **files):
    vocabulary = {
        "type": "WordLevel",
        "vocab": {word: n for n, word in enumerate(WORDS)},
        "unk_token": "[UNK]",
    }
    tokenizer = {"version": "1.0", "model": vocabulary, "pre_tokenizer": {"type": "Whitespace"}}
    for name, model in graphs.items():
        write_model(model, folder / f"{name}.onnx")
    for name, content in ({"tokenizer": tokenizer} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def language_model(folder, **graphs):
    config = {"architectures": ["TinyForCausalLM"], "max_position_embeddings": CONTEXT, "eos_token_id": 2}
    return write_folder(folder, graphs or {"model": decoder()}, config=config)


def encoder_decoder(folder, *, of_text=False, forms=("split",)):
    prompt, step = (decoder(past=past, cross=True, masks=of_text) for past in (False, True))
    graphs = {"encoder_model": encoder(of_text=of_text)}
    graphs |= {"decoder_model": prompt, "decoder_with_past_model": step} if "split" in forms else {}
    graphs |= {"decoder_model_merged": merged(prompt, step)} if "merged" in forms else {}
    files = {"config": {"max_target_positions": CONTEXT, "decoder_start_token_id": 1, "eos_token_id": 2}}
    if not of_text:
        languages = {"lang_to_id": {"<|en|>": 3, "<|de|>": 4}, "task_to_id": {"transcribe": 0}}
        files["generation_config"] = languages | {
            "suppress_tokens": [0, 1],
            "bad_words_ids": [[3], [4], [5, 6]],
            "begin_suppress_tokens": [2],
        }
        sizes = {
            "sampling_rate": RATE,
            "feature_size": BINS,
            "chunk_length": 1,
            "n_fft": 400,
            "hop_length": 160,
        }
        files["preprocessor_config"] = {"feature_extractor_type": "WhisperFeatureExtractor", **sizes}
    return write_folder(folder, graphs, **files)


def write_texts(path, count=24, seed=0):
    random = np.random.default_rng(seed)
    path.write_text(
        "".join(" ".join(random.choice(WORDS[5:], random.integers(4, 20))) + "\n" for _ in range(count))
    )
    return path


def write_clips(folder, count=12, seed=0):
    folder.mkdir()
    random = np.random.default_rng(seed)
    for number in range(count):
        times = np.arange(random.integers(RATE // 2, RATE)) / RATE
        soundfile.write(
            folder / f"{number:02d}.wav", np.sin(random.uniform(500, 20_000) * times**1.5) / 2, RATE
        )
    return folder
