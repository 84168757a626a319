"""Token ids and rendered prompts, against `tokenizers` and `transformers`."""

import json
import random
import shutil
import unicodedata

import gguf
import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

VARIED = [
    "",
    " ",
    "Hello, world! It's 9:41; they'LL say I'M done, won't they? It'ſ",
    "def f(x):\r\n\treturn x ** 2  # squared\r\n\r\n\r\n    \n",
    "1234567 3.14159 ١٢٣٤ ४५६ ²³ ½ Ⅷ a1b22c333  4444",
    "Crème brûlée, cre\u0300me, \u212b \u2126 \u0958 q\u0307\u0323 \u0301lone \u0344",
    "你好，世界。こんにちは 안녕 \u1112\u1161\u11ab \uac00\u11a7 สวัสดี नमस्ते مَرْحَبًا Привет",
    "👩‍👩‍👧 🇮🇸 ❤️ 1️⃣ 🎉🚀",
    "a\u180e\u180e b \u180e\n\x85\x85c\xa0\xa0d\u2028\u2029e\u3000\u3000f\u200b\ufeff \x1c\x1f g",
    "nul\x00 bell\x07 del\x7f ab\x04cd \U000e0001 \U0010ffff",
    "<|im_start|>user\nhi<|im_end|> <|im_end <|<|endoftext|>|> <think></think>\u0338<tool_call>",
    " " * 300 + "x" + "\n" * 70 + "=" * 257 + "a" * 131,
]
WORDS = ["the", " return", "self", "'s", "'RE", "'ll", "\r\n", "  ", "\n\n", "    ", "2024", "()"]
SPELLINGS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<think>", "</think>", "<|", "|>"]
SPACES = " \t\n\r\v\f\x1c\x85\xa0\u1680\u180e\u2003\u2028\u202f\u3000"
BLOCKS = [
    (0x0, 0x7F),
    (0x20, 0x7E),
    (0xA0, 0x24F),
    (0x300, 0x36F),
    (0x370, 0x6FF),
    (0x900, 0xFFF),
    (0x1100, 0x11FF),
    (0x1E00, 0x22FF),
    (0x3040, 0x30FF),
    (0x4E00, 0x4FFF),
    (0xAC00, 0xAC40),
    (0xF900, 0xFB4F),
]
# Libraries follow different versions of Unicode, and agree on the characters of an old one.
ALPHABETS = [
    [chr(c) for c in range(low, high + 1) if unicodedata.ucd_3_2_0.category(chr(c)) != "Cn"]
    for low, high in BLOCKS
] + [[chr(c) for c in range(0x1F600, 0x1F650)], WORDS, WORDS, SPELLINGS, SPACES, "0123456789"]


def random_texts(count):
    rng = random.Random(1)
    for _ in range(count):
        runs = (rng.choices(rng.choice(ALPHABETS), k=rng.randint(1, 5)) for _ in range(12))
        yield "".join(piece for run in runs for piece in run)


TEXTS = VARIED + list(random_texts(1500))


def check_ids(probe, model, folder):
    oracle = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for controls in (True, False):
        oracle.encode_special_tokens = not controls
        results = probe(model, [{"text": text, "controls": controls} for text in TEXTS])
        for text, result in zip(TEXTS, results, strict=True):
            ids = oracle.encode(text, add_special_tokens=False).ids
            assert result["ids"] == ids, ascii(text)
            assert result["decoded"] == oracle.decode(ids, skip_special_tokens=False)
    oracle.encode_special_tokens = False
    assert probe(model, [{"raw": "Once upon"}])[0]["ids"] == oracle.encode("Once upon").ids


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def write_gguf(path, folder, pre, bos=None):
    """A file with only the tokenizer of `folder`, under the keys that converters write."""
    source = read_json(folder / "tokenizer.json")
    entries = {i: (text, gguf.TokenType.NORMAL) for text, i in source["model"]["vocab"].items()}
    for token in source["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        entries[token["id"]] = (token["content"], kind)
    tokens, types = zip(*(entries[i] for i in range(len(entries))), strict=True)
    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    merges = source["model"]["merges"]
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_chat_template(read_json(folder / "tokenizer_config.json")["chat_template"])
    if bos is not None:
        writer.add_bos_token_id(bos)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(params=["target", "pocket-IQ4_XS.gguf"])
def pocket_model(request, pocket):
    return pocket / request.param


@pytest.fixture(params=["folder", "gguf"])
def smollm_model(request, smollm, tmp_path):
    return (
        smollm if request.param == "folder" else write_gguf(tmp_path / "a.gguf", smollm, "smollm")
    )


def test_pocket_ids(probe, pocket, pocket_model):
    check_ids(probe, pocket_model, pocket / "target")


def test_smollm_ids(probe, smollm, smollm_model):
    check_ids(probe, smollm_model, smollm)


def like_qwen2(source):
    pattern = source["pre_tokenizer"]["pretokenizers"][0]["pattern"]
    pattern["Regex"] = pattern["Regex"].replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")


def like_llama3(source):
    like_qwen2(source)
    pattern = source["pre_tokenizer"]["pretokenizers"][0]["pattern"]
    pattern["Regex"] = pattern["Regex"].replace(r"|\p{N}|", r"|\p{N}{1,3}|")
    source["normalizer"] = None
    model = source["model"]
    model["ignore_merges"] = True
    # Leaves tokens that only the whole-word rule reaches.
    model["merges"] = [" ".join(pair) for pair in model["merges"][:300]]
    bos = source["added_tokens"][0]
    name = bos["content"]
    single = [{"SpecialToken": {"id": name, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    template = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {name: {"id": name, "ids": [bos["id"]], "tokens": [name]}},
    }
    steps = [source["post_processor"], template]
    source["post_processor"] = {"type": "Sequence", "processors": steps}


def like_gpt2(source):
    source["normalizer"] = None
    source["pre_tokenizer"] = source["pre_tokenizer"]["pretokenizers"][1] | {"use_regex": True}


def add_merges_across_words(source):
    """Merges that the pocket's own pattern never allows, so that a wrong cut changes the ids."""
    model = source["model"]
    # After ASCII: the bytes that begin or end a combining mark, U+180E and other spaces.
    lefts, rights = "0123456789aesĠĊİħ", "0123456789ĠĊÌÍàáÂ"
    pairs = [[a, b] for a in lefts for b in rights if a + b not in model["vocab"]]
    for pair in pairs:
        model["vocab"]["".join(pair)] = len(model["vocab"])
    model["merges"] = pairs + model["merges"]
    for token in source["added_tokens"]:
        token["id"] += len(pairs)


@pytest.mark.parametrize(
    ("pre", "edit"),
    [("qwen35", None), ("qwen2", like_qwen2), ("llama-bpe", like_llama3), ("gpt-2", like_gpt2)],
)
def test_each_pre_tokenizer(probe, pocket, tmp_path, pre, edit):
    folder = shutil.copytree(pocket / "target", tmp_path / "model", copy_function=shutil.copyfile)
    source = read_json(folder / "tokenizer.json")
    add_merges_across_words(source)
    if edit:
        edit(source)
    (folder / "tokenizer.json").write_text(json.dumps(source))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "none"}))
    check_ids(probe, folder, folder)
    bos = source["added_tokens"][0]["id"]
    check_ids(probe, write_gguf(tmp_path / "a.gguf", folder, pre, bos), folder)


def test_any_tokens_decode_as_python_decodes_their_bytes(probe, pocket):
    oracle = Tokenizer.from_file(str(pocket / "target" / "tokenizer.json"))
    spellings = gguf.vocab.bytes_to_unicode()
    rng = random.Random(2)
    edges = b"a\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf1\xf4\xf5\xff"
    streams = [bytes(rng.choices(edges, k=rng.randint(0, 12))) for _ in range(3000)]
    requests = [{"ids": [oracle.token_to_id(spellings[b]) for b in data]} for data in streams]
    for data, result in zip(streams, probe(pocket / "target", requests), strict=True):
        assert result["decoded"] == data.decode(errors="replace"), data


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


HISTORY = [
    turn("system", "Be brief."),
    turn("user", " Hello!\r\n"),
    turn("assistant", "Hi.", reasoning_content="\nA greeting.\n"),
    turn("user", "Again, 2024 times"),
    turn("assistant", "<think>\nWhy?\n</think>\n\nNo."),
    turn("user", "\n\ncre\u0300me 🎉"),
]
TOOL = {"type": "function", "function": {"name": "météo", "description": "<b>&'</b>"}}
CONVERSATIONS = [
    {"messages": HISTORY},
    {"messages": HISTORY[1:], "thinking": False},
    {"messages": HISTORY, "thinking": True, "variables": {"preserve_thinking": True}},
    {"messages": HISTORY[:2], "variables": {"tools": [TOOL]}},
    *({"messages": [turn("user", text)]} for text in TEXTS[:200] if "<|" not in text),
]


def check_prompts(probe, model, folder):
    oracle = AutoTokenizer.from_pretrained(folder)
    # transformers may swap in the pre-tokenizer of its own class, so the ids come from the file.
    as_written = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for request, result in zip(CONVERSATIONS, probe(model, CONVERSATIONS), strict=True):
        variables = {"add_generation_prompt": True, **request.get("variables", {})}
        if "thinking" in request:
            variables["enable_thinking"] = request["thinking"]
        text = oracle.apply_chat_template(request["messages"], tokenize=False, **variables)
        assert result["text"] == text
        assert result["ids"] == as_written.encode(text, add_special_tokens=False).ids
        if len(request["messages"]) > 1:
            whole = oracle.apply_chat_template(request["messages"], return_dict=True, **variables)
            assert result["ids"] == whole["input_ids"]


def test_pocket_prompts(probe, pocket, pocket_model):
    check_prompts(probe, pocket_model, pocket / "target")


def test_smollm_prompts(probe, smollm, smollm_model):
    check_prompts(probe, smollm_model, smollm)


def test_reference_prompts(probe, pocket, pocket_model):
    cases = read_json(pocket / "reference" / "cases.json")["cases"]
    requests = [{"raw": case["text"]} for case in cases]
    chats = [case for case in cases if "messages" in case]
    for case in chats:
        request = {"messages": case["messages"], "thinking": case["enable_thinking"]}
        requests.append(request | {"tools": case.get("tools") or []})
    assert chats
    for case, result in zip(cases + chats, probe(pocket_model, requests), strict=True):
        assert result == {"ids": case["prompt_ids"], "text": case["text"]}, case["name"]
