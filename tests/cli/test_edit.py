import pytest
from gguf import GGUFValueType as Type
from support.command_line import invoke
from support.samples import contents, sample_file

from ferrule import Error


@pytest.fixture
def model(tmp_path):
    return sample_file(tmp_path / "a.gguf", alignment=64)


@pytest.mark.parametrize(
    ("option", "key", "expected"),
    [
        ("general.name=1.0 = é", "general.name", ([Type.STRING], "1.0 = é")),
        ("small=-128", "small", ([Type.INT8], -128)),
        ("small:uint64=18446744073709551615", "small", ([Type.UINT64], 2**64 - 1)),
        ("llama.rope.freq_base=5", "llama.rope.freq_base", ([Type.FLOAT32], 5.0)),
        ("tokenizer.ggml.add_bos_token=False", "tokenizer.ggml.add_bos_token", ([Type.BOOL], False)),
        ("tokenizer.ggml.scores=[1, 2.5]", "tokenizer.ggml.scores", ([Type.ARRAY, Type.FLOAT32], [1.0, 2.5])),
        ('new:string[]=["a"]', "new", ([Type.ARRAY, Type.STRING], ["a"])),
        ("new=some text", "new", ([Type.STRING], "some text")),
        ("general.alignment=256", "general.alignment", ([Type.UINT32], 256)),
    ],
)
def test_set_changes_one_key_and_nothing_else(model, option, key, expected):
    keys, tensors = contents(model)
    invoke("edit", model, out := model.with_name("b.gguf"), "--set", option)
    assert contents(out) == (keys | {key: expected}, tensors)


def test_removing_the_alignment_repacks_the_tensors(model):
    invoke("edit", model, out := model.with_name("b.gguf"), "--remove", "general.alignment")
    assert out.read_bytes() == sample_file(model.with_name("c.gguf")).read_bytes()


def test_a_template_saved_on_windows(model, tmp_path):
    (tmp_path / "chat.jinja").write_bytes("\ufeff{{ a }}\r\né".encode())
    invoke("edit", model, tmp_path / "b.gguf", "--set-file", f"tokenizer.chat_template={tmp_path / 'chat.jinja'}")
    assert contents(tmp_path / "b.gguf")[0]["tokenizer.chat_template"][1] == "{{ a }}\né"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "Nothing to change"),
        (["--set", "small"], "KEY=VALUE"),
        (["--set", "small=128"], "does not fit small, of type int8"),
        (["--set", "small=1.5"], "takes a value of type int8"),
        (["--set", "small=true"], "takes a value of type int8"),
        (["--set", "llama.block_count=-1"], "does not fit"),
        (["--set", "llama.rope.freq_base=1e99"], "does not fit"),
        (["--set", "tokenizer.ggml.tokens=a"], "written like"),
        (["--set", "new=1"], "name its type"),
        (["--set", "new:uint3=1"], "Did you mean uint32"),
        (["--set", "split.count:uint16=2"], "describes shards"),
        (["--set", "general.alignment=48"], "power of two"),
        (["--remove", "general.nam"], "Did you mean general.name"),
    ],
)
def test_mistakes_write_nothing(model, options, message):
    with pytest.raises(Error, match=message):
        invoke("edit", model, model.with_name("b.gguf"), *options)
    assert list(model.parent.iterdir()) == [model]
