import json
import re
import termios

import pytest

DIM = r"\x1b\[2m(.*?)\x1b\[0m"
CTRL_C, CTRL_D, UP, LEFT, BACKSPACE = "\x03", "\x04", "\x1b[A", "\x1b[D", "\x7f"


def tokens_read(shown):
    return int(re.search(r"read (\d+) tokens", shown)[1])


@pytest.fixture
def chat(terminal, folder):
    opened = terminal("run", folder, "--temperature", 0, "--think", "off", "--context", 256)
    opened.prompt()
    return opened


def test_a_chat_remembers_until_it_is_cleared(chat, lockstep, folder):
    first = chat.say("Hello!")
    assert "Hello! How can I help you?" in first
    second = chat.say("What is 47 + 38?")
    assert "47 + 38 = 85." in second
    turns = (
        "<|im_start|>user\nHello!<|im_end|>\n<|im_start|>assistant\nHello! How can I help you?"
        "<|im_end|>\n<|im_start|>user\nWhat is 47 + 38?<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    assert tokens_read(second) == len(lockstep.json("tokenize", folder, turns, "--raw")["tokens"])
    assert "not a command" in chat.say("/claer")
    chat.say("/clear")
    assert tokens_read(chat.say("Hello!")) == tokens_read(first)
    chat.type("/exit\r")
    assert chat.wait() == 0


def test_editing_history_and_continued_lines(chat):
    assert "Zürich 你好\r\n" in chat.say(f"Repeat this: Zürich 你世好{LEFT}{BACKSPACE}")
    chat.say("/clear")
    assert "Zürich 你好\r\n" in chat.say(UP + UP)
    chat.say("/clear")
    chat.type("The password is walrus-4071.\\\r")
    chat.prompt(".")
    assert "The password is walrus-4071." in chat.say("What is the password?")
    chat.type(CTRL_D)
    assert chat.wait() == 0


def test_a_refused_turn_loses_nothing(chat):
    chat.say("Hello!")
    undisturbed = tokens_read(chat.say("Hello!"))
    chat.say("/clear")
    chat.say("Hello!")
    assert re.search(r"error.*context", chat.say("1" * 300))
    assert tokens_read(chat.say("Hello!")) == undisturbed


def test_ctrl_c_stops_the_reply_and_the_chat_goes_on(terminal, endless):
    chat = terminal(*endless)
    chat.prompt()
    read = []
    for _ in range(2):
        chat.type("Hello\r")
        chat.expect(r"Hello\r+\n[\s\S]{20}")
        chat.type(CTRL_C)
        ending = chat.expect(r"read \d+ tokens.*seed")
        assert "context is full" not in ending
        read.append(tokens_read(ending))
        chat.prompt()
    assert read[1] > 2 * read[0]
    chat.type("never sent")
    chat.expect("never sent")
    chat.type(CTRL_C)
    assert "tokens" not in chat.prompt()
    chat.type(CTRL_D)
    assert chat.wait() == 0


@pytest.mark.parametrize("settings", ["", "bind -v"])
def test_ctrl_c_is_a_key_only_while_a_message_is_edited(terminal, gguf, tmp_path, settings):
    (path := tmp_path / "editrc").write_text(f"{settings}\n")
    chat = terminal("run", gguf, "--context", 64, env={"EDITRC": path})

    def is_a_signal():
        return termios.tcgetattr(chat.keyboard)[6][termios.VINTR] == CTRL_C.encode()

    for keys in CTRL_C, "never sent" + CTRL_C, CTRL_D:
        assert "tok/s" not in chat.prompt() and not is_a_signal()
        chat.type(keys)
    assert chat.wait() == 0 and is_a_signal()


def test_ctrl_c_still_prints_the_json(terminal, endless, tmp_path):
    (path := tmp_path / "prompt.txt").write_text("1" * 30000)
    once = terminal(*endless, "--prompt-file", path, "--json", "--device", "cpu", "--threads", 1)
    once.expect("reading the prompt")
    once.type(CTRL_C)
    reply = json.loads(re.search(r"\{.*", once.expect(r"\}\}\r\n"))[0])
    assert (reply["finish_reason"], once.wait()) == ("cancelled", 130)


def test_thinking_is_dimmed(terminal, gguf):
    command = "run", gguf, "What is 47 + 38?", "--think", "on", "--temperature", 0
    thought = "Thinking: Units: 7 + 8 = 15. Tens: 4 + 3 = 7. Together 85."
    shown = terminal(*command).expect("tok/s")
    assert "".join(re.findall(DIM, shown)) == thought
    assert "47 + 38 = 85." in re.sub(DIM, "", shown)
    plain = terminal(*command, env={"NO_COLOR": "1"}).expect("tok/s")
    assert f"{thought}\r\n\r\n47 + 38 = 85." in plain
    assert not re.search(r"\x1b\[\d*m", plain)


def test_a_reply_cannot_steer_the_terminal(terminal, lockstep, folder_copy):
    path = folder_copy / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary, escape = tokenizer["model"]["vocab"], chr(0x100 + 0x1B)
    vocabulary["!"], vocabulary[escape] = vocabulary[escape], vocabulary["!"]
    path.write_text(json.dumps(tokenizer))

    command = "run", folder_copy, "Hello", "--think", "off", "--temperature", 0
    assert lockstep.output(*command) == "Hello\x1b How can I help you?\n"
    assert "Hello\\x1b How can I help you?" in terminal(*command).expect("tok/s")


@pytest.mark.parametrize("flag", ["--json", "--raw"])
def test_one_shot_flags_need_a_prompt(terminal, gguf, flag):
    once = terminal("run", gguf, flag)
    once.expect(f"{flag} answers once")
    assert once.wait() == 2
