"""What users run in place of `predict`. For each line that it is sent, one runs and prints its seconds an item.

    python benchmarks/job_peers.py PEER MODEL ITEMS.txt

`contenders.py` starts each in a process of its own, with whichever interpreter has its packages. The second number
is the CPU time of that process.
"""

import json
import os
import sys
import time
from pathlib import Path

NEW_TOKENS = 128


def optimize(release, items):
    import optimizer

    engine = optimizer.load(release)
    return lambda: engine.predict(items)


def optimize_arrays(release, texts):
    import optimizer

    engine = optimizer.load(release)
    return lambda: engine.predict(texts, as_arrays=True)


class _Files:
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        from PIL import Image

        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def data_loader(name, paths):
    """PyTorch eager in FP16, with 14 workers that are kept between runs. The weights are random."""
    import timm
    import torch
    from torchvision import transforms as t

    torch.backends.cudnn.benchmark = True
    model = timm.create_model(name).eval().half().cuda().to(memory_format=torch.channels_last)
    steps = [t.Resize(256, t.InterpolationMode.BICUBIC), t.CenterCrop(224), t.ToTensor()]
    files = _Files(paths, t.Compose([*steps, t.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]))
    loader = torch.utils.data.DataLoader(files, 64, num_workers=14, pin_memory=True, persistent_workers=True)

    @torch.inference_mode()
    def run():
        found = []
        for batch in loader:
            pixels = batch.cuda(non_blocking=True).to(torch.half, memory_format=torch.channels_last)
            scores, classes = model(pixels).softmax(1).topk(5)
            found += zip(scores.tolist(), classes.tolist(), strict=True)
        return found

    return run


def sentence_transformers(folder, texts):
    """In FP16 on the GPU, at batch 256. It gives one array."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(folder, device="cuda").half()
    return lambda: model.encode(texts, batch_size=256)


def _sentence_backend(backend, folder, texts):
    """The back end in FP32 and, by the library's own dynamic quantiser, in INT8 for ONNX."""
    import sentence_transformers as library

    model = library.SentenceTransformer(folder, backend=backend.removesuffix("-int8"), device="cpu")
    if backend == "onnx-int8":
        model.save(saved := f"{folder}-int8")
        library.export_dynamic_quantized_onnx_model(model, "avx512_vnni", saved)
        named = {"file_name": "onnx/model_qint8_avx512_vnni.onnx"}
        model = library.SentenceTransformer(saved, backend="onnx", device="cpu", model_kwargs=named)
    return lambda: model.encode(texts)


def sentence_onnx(folder, texts):
    return _sentence_backend("onnx", folder, texts)


def sentence_onnx_int8(folder, texts):
    return _sentence_backend("onnx-int8", folder, texts)


def sentence_openvino(folder, texts):
    return _sentence_backend("openvino", folder, texts)


def opencv_loop(model, paths):
    """A YOLOv5 at 320, in a default ONNX Runtime session."""
    import cv2
    import numpy as np
    import onnxruntime

    session = onnxruntime.InferenceSession(model)

    def detect(path):
        image = cv2.imread(path)
        zoom = 320 / max(image.shape[:2])
        height, width = (round(side * zoom) for side in image.shape[:2])
        top, left = (320 - height) // 2, (320 - width) // 2
        margins = top, 320 - height - top, left, 320 - width - left
        boxed = cv2.copyMakeBorder(cv2.resize(image, (width, height)), *margins, cv2.BORDER_CONSTANT, value=(114,) * 3)
        rows = session.run(None, {"images": cv2.dnn.blobFromImage(boxed, 1 / 255, swapRB=True)})[0][0]
        rows = rows[rows[:, 4] > 0.25]
        scores, classes = rows[:, 5:].max(axis=1) * rows[:, 4], rows[:, 5:].argmax(axis=1)
        boxes = np.column_stack([rows[:, :2] - rows[:, 2:4] / 2 - (left, top), rows[:, 2:4]]) / zoom
        kept = cv2.dnn.NMSBoxesBatched(boxes, scores, classes, 0.25, 0.45)
        return [(int(classes[n]), float(scores[n]), boxes[n].tolist()) for n in kept]

    return lambda: list(map(detect, paths))


def ultralytics(model, paths):
    """It reads only its own layout, so the graph gets the few nodes that turn YOLOv5's into that."""
    import onnx
    from onnx import compose, parser
    from ultralytics import YOLO

    graph = onnx.load(model)
    head = parser.parse_model(f"""<ir_version: {graph.ir_version}, opset_import: ["": 13]>
        head (float[1, 6300, 85] rows) => (float[1, 84, 6300] columns) <int64[3] sizes = {{4, 1, 80}}> {{
            boxes, objectness, classes = Split<axis = 2>(rows, sizes)
            scores = Mul(objectness, classes)
            joined = Concat<axis = 2>(boxes, scores)
            columns = Transpose<perm = [0, 2, 1]>(joined)
        }}""")
    del head.opset_import[:]
    head.opset_import.extend(graph.opset_import)
    onnx.save(
        compose.merge_models(graph, head, [("output0", "rows")]), turned := Path(sys.argv[3]).with_suffix(".onnx")
    )
    detector = YOLO(turned, task="detect")
    settings = {"imgsz": 320, "iou": 0.45, "verbose": False, "stream": True}
    return lambda: [found.boxes.data.tolist() for found in detector.predict(sys.argv[3], **settings)]


def optimize_tokens(release, prompts):
    import optimizer

    engine = optimizer.load(release)
    tokenizer = engine.predictor.processor.preprocessor.uncut.tokenizer
    # A text that ended early would flatter the rate.
    assert len(tokenizer.encode(engine.predict(prompts[:1], max_new_tokens=NEW_TOKENS)[0])) > NEW_TOKENS - 3
    return lambda: engine.predict(prompts, max_new_tokens=NEW_TOKENS)


def genai_tokens(folder, prompts):
    """onnxruntime-genai's own loop, one prompt at a time, on all cores. By default it takes half of them."""
    import onnxruntime_genai as genai

    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": os.cpu_count()}}}}))
    model = genai.Model(config)
    tokenizer = genai.Tokenizer(model)

    def generate(prompt):
        ids, parameters = tokenizer.encode(prompt), genai.GeneratorParams(model)
        parameters.set_search_options(max_length=len(ids) + NEW_TOKENS)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(ids)
        while not generator.is_done():
            generator.generate_next_token()
        return tokenizer.decode(generator.get_sequence(0)[len(ids) :])

    return lambda: list(map(generate, prompts))


def bare_loop(folder, prompts):
    """The graph of onnxruntime-genai's builder in plain ONNX Runtime, with one cache buffer and a CUDA graph.

    It reads a prompt token by token, and each of those steps counts as a new token.
    """
    import numpy as np
    import onnx
    import onnxruntime as ort
    from tokenizers import Tokenizer

    model, rows, capacity = onnx.load(f"{folder}/model.onnx"), len(prompts), 2 * NEW_TOKENS
    model.graph.node.append(onnx.helper.make_node("ArgMax", ["logits"], ["best"], axis=-1, keepdims=0))
    logits = next(output for output in model.graph.output if output.name == "logits")
    logits.CopyFrom(onnx.helper.make_tensor_value_info("best", onnx.TensorProto.INT64, None))
    ort.preload_dlls()
    provider = "CUDAExecutionProvider", {"enable_cuda_graph": 1}
    session = ort.InferenceSession(model.SerializeToString(), providers=[provider])
    binding, values = session.io_binding(), {}
    sizes = json.loads(Path(folder, "genai_config.json").read_text())["model"]["decoder"]
    for tensor in session.get_inputs():
        if tensor.name.startswith("past"):
            zeros = np.zeros((rows, sizes["num_key_value_heads"], capacity, sizes["head_size"]), np.float16)
        else:
            zeros = np.zeros((rows, capacity if tensor.name == "attention_mask" else 1), np.int64)
        values[tensor.name] = value = ort.OrtValue.ortvalue_from_numpy(zeros, "cuda")
        binding.bind_ortvalue_input(tensor.name, value)
        if tensor.name.startswith("past"):
            binding.bind_ortvalue_output(tensor.name.replace("past_key_values", "present"), value)
    binding.bind_ortvalue_output("best", values["input_ids"])
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")

    def run():
        given = np.array([each.ids for each in tokenizer.encode_batch(prompts)])
        mask, written = np.zeros((rows, capacity), np.int64), []
        for step in range(NEW_TOKENS):
            if step < given.shape[1]:
                values["input_ids"].update_inplace(given[:, step : step + 1].copy())
            mask[:, step] = 1
            values["attention_mask"].update_inplace(mask)
            session.run_with_iobinding(binding)
            written.append(values["input_ids"].numpy())
        return tokenizer.decode_batch(np.hstack(written)[:, given.shape[1] - 1 :].tolist())

    return run


def transformers_tokens(name, prompts):
    """In FP16 on a GPU, with a static cache, for which `generate` compiles the model."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16).cuda()
    settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "cache_implementation": "static"}

    def run():
        given = tokenizer(prompts, return_tensors="pt").to("cuda")
        return tokenizer.batch_decode(model.generate(**given, **settings)[:, given.input_ids.shape[1] :])

    return run


def _saving(transcribe, recordings, name):
    """Each transcript is left beside its recording, to be scored."""
    return lambda: [Path(f"{path}.{name}.txt").write_text(transcribe(path)) for path in recordings]


def optimize_speech(release, recordings):
    import optimizer

    engine = optimizer.load(release)
    return _saving(lambda path: engine.predict([path])[0], recordings, "optimize")


def faster_whisper(name, recordings):
    """In INT8 with one beam, and otherwise with its defaults."""
    import ctranslate2
    import faster_whisper as peer

    folder = Path(sys.argv[3]).with_name("ctranslate2")
    converter = ctranslate2.converters.TransformersConverter(name, copy_files=["tokenizer.json"])
    model = peer.WhisperModel(
        converter.convert(str(folder), quantization="int8", force=True),
        "cpu",
        compute_type="int8",
        cpu_threads=os.cpu_count(),
    )

    def transcribe(path):
        return "".join(segment.text for segment in model.transcribe(path, beam_size=1)[0])

    return _saving(transcribe, recordings, "faster-whisper")


def transformers_speech(name, recordings):
    """Its long-form decoding, in FP32."""
    import soundfile
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    settings = {"truncation": False, "padding": "longest", "return_attention_mask": True, "return_tensors": "pt"}

    def transcribe(path):
        given = processor(soundfile.read(path)[0], sampling_rate=16000, **settings)
        return processor.batch_decode(model.generate(**given, return_timestamps=True), skip_special_tokens=True)[0]

    return _saving(transcribe, recordings, "Transformers")


def rapidocr(_, pages):
    from rapidocr_onnxruntime import RapidOCR

    reader = RapidOCR()
    return lambda: [reader(page)[0] for page in pages]


def main():
    peer, model, listing = sys.argv[1:]
    items = Path(listing).read_text().splitlines()
    # Libraries print to standard output too.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    run = globals()[peer](model, items)
    print("ready", file=answers, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter(), time.process_time()
        results = run()
        seconds = time.perf_counter() - start[0], time.process_time() - start[1]
        assert len(results) == len(items)
        del results
        print(json.dumps([own / len(items) for own in seconds]), file=answers, flush=True)


if __name__ == "__main__":
    main()
