import gguf
import pytest

from ferrule import Error
from ferrule.formats.file_types import FILE_TYPES, FILE_TYPES_BY_ID, file_type, identify
from ferrule.formats.recipes import fitted
from ferrule.formats.tensor_types import tensor_type


def test_ids_are_those_of_the_gguf_package():
    theirs = {kind.name.split("_", 1)[1]: kind.value for kind in gguf.LlamaFileType if kind.name != "GUESSED"}
    assert theirs.items() <= {name: kind.id for name, kind in FILE_TYPES.items()}.items()
    assert len(FILE_TYPES) == len(FILE_TYPES_BY_ID) == 37


def test_names_parse_in_any_case_and_short_ones_mean_medium():
    assert [file_type(name).name for name in ("q4_k_s", "Q3_K", "q4_k", " Q5_K ", "Q2_K")] == [
        "Q4_K_S",
        "Q3_K_M",
        "Q4_K_M",
        "Q5_K_M",
        "Q2_K",
    ]
    with pytest.raises(Error, match="Did you mean Q4_K_M"):
        file_type("Q4_KM")


@pytest.mark.parametrize(
    ("stated", "description"),
    [
        (19, "IQ2_XXS - 2.0625 bpw"),
        (None, "Q4_K - Medium (guessed)"),
        ("Q8_0", "Q4_K - Medium (guessed)"),
        (1024 + 7, "Q8_0 (guessed)"),
        (33, "unknown (33: the withdrawn Q4_0_4_4)"),
        (500, "unknown (500)"),
    ],
)
def test_a_files_type_is_stated_or_guessed_from_most_weights(stated, description):
    tensors = [(tensor_type("F32").id, 10)] * 9 + [(tensor_type("Q4_K").id, 1000), (tensor_type("Q6_K").id, 500)]
    assert identify(stated, tensors)[1] == description


def test_nothing_is_guessed_without_known_tensors():
    assert identify(None, []) == identify(None, [(31, 64)]) == (None, "unknown")


@pytest.mark.parametrize(
    ("wanted", "narrow"),
    [
        *((name, "Q4_0") for name in ("Q2_K", "Q3_K", "Q2_0", "TQ1_0", "TQ2_0")),
        *((name, "IQ4_NL") for name in ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS")),
        *{"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "Q1_0": "F16", "Q4_0": "Q4_0"}.items(),
    ],
)
def test_rows_that_blocks_do_not_divide_fall_back(wanted, narrow):
    assert [fitted(tensor_type(wanted), row).name for row in (512, 288, 14)] == [wanted, narrow, "F16"]
