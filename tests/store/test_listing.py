import pytest

from ferrule import Error
from ferrule.store.listing import choose, gguf_models

FILES = [
    "README.md",
    "mmproj-F16.gguf",
    "M-7B.imatrix.gguf",
    "M-7B-BF16.gguf",
    "M-7B-fp16.gguf",
    "M-7B.Q2_K.gguf",
    "M-7B.Q2_K_S.gguf",
    "m-7b-q4_k_m-00001-of-00002.gguf",
    "m-7b-q4_k_m-00002-of-00002.gguf",
    "m-7b-q4_k_m.gguf",
    "M-7B-Q4_0_4_4.gguf",
    "M-7B-IQ4_XS.gguf",
    "M-7B-Q5_K.gguf",
    "M-7B-Q6_K_L.gguf",
    "M-7B-UD-Q4_K_XL.gguf",
    "Q8_0/M-7B-Q8_0-00002-of-00002.gguf",
    "Q8_0/M-7B-Q8_0-00001-of-00002.gguf",
    "M-7B-Q3_K_S.gguf",
    "M-1B-Q3_K_S.gguf",
]


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("Q4_K_M", ["m-7b-q4_k_m.gguf"]),
        ("q4_k", ["m-7b-q4_k_m.gguf"]),
        ("F16", ["M-7B-fp16.gguf"]),
        ("bf16", ["M-7B-BF16.gguf"]),
        ("Q2_K", ["M-7B.Q2_K.gguf"]),
        ("Q5_K_M", ["M-7B-Q5_K.gguf"]),
        ("UD-Q4_K_XL", ["M-7B-UD-Q4_K_XL.gguf"]),
        ("Q8_0", ["Q8_0/M-7B-Q8_0-00001-of-00002.gguf", "Q8_0/M-7B-Q8_0-00002-of-00002.gguf"]),
        ("M-1B-Q3_K_S.gguf", ["M-1B-Q3_K_S.gguf"]),
        ("Q4_0", None),
        ("Q6_K", None),
        ("Q4_XS", None),
        ("imatrix", None),
    ],
)
def test_a_tag_finds_its_own_files_only(tag, expected):
    assert choose("a/b", gguf_models(FILES), tag) == expected


def test_two_models_of_one_type_are_not_guessed_between():
    with pytest.raises(Error, match=r"several Q3_K_S models.*M-7B-Q3_K_S, M-1B-Q3_K_S"):
        choose("a/b", gguf_models(FILES), "Q3_K_S")
