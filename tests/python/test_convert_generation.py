import pytest
from tiny_checkpoint import TinyCheckpoint

from kvkeep.errors import ModelError


def defaults_of(convert, generation, **config):
    model = TinyCheckpoint(**config)
    if generation is not None:
        model.files["generation_config.json"] = generation
    fields = convert(model).fields
    keys = fields.pop("kvkeep.added_keys", [])
    assert keys == [key for key in fields if key.startswith(("general.sampling.", "kvkeep."))]
    return {key.rpartition(".")[2]: fields[key] for key in keys}


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        (
            {"temperature": 0.5, "top_k": 20.0, "top_p": 0.75},
            {"temp": 0.5, "top_k": 20, "top_p": 0.75},
        ),
        ({"min_p": 0.25, "repetition_penalty": 2}, {"min_p": 0.25, "penalty_repeat": 2}),
        ({"do_sample": False, "max_new_tokens": 7}, {"temp": 0, "max_new_tokens": 7}),
        ({"do_sample": True, "temperature": 1, "top_k": -1, "top_p": None, "max_length": 9}, {}),
    ],
)
def test_stated_defaults_are_carried(convert, generation, expected):
    assert defaults_of(convert, generation) == expected


def test_the_config_has_the_defaults_only_where_there_is_no_generation_config(convert):
    assert defaults_of(convert, None, top_k=3) == {"top_k": 3}
    assert defaults_of(convert, {}, top_k=3) == {}


@pytest.mark.parametrize(
    "field",
    [
        {"temperature": -1},
        {"top_p": "0.9"},
        {"top_k": 2.5},
        {"top_k": float("nan")},
        {"do_sample": "no"},
    ],
)
def test_a_default_that_makes_no_sense_is_refused_by_name(convert, field):
    with pytest.raises(ModelError, match=f"`{next(iter(field))}` in generation_config.json"):
        defaults_of(convert, field)


def test_a_setting_that_is_not_applied_is_named(convert, capsys):
    defaults_of(convert, {"no_repeat_ngram_size": 3, "typical_p": 1.0})
    said = capsys.readouterr().err
    assert "does not apply `no_repeat_ngram_size`" in said
    assert "typical_p" not in said


def test_only_templates_from_files_of_their_own_are_left_out_of_the_digest(convert, tmp_path):
    model = TinyCheckpoint()
    names = ["tool_use", "rag", *"edcba"]
    listed = [{"name": name, "template": "x"} for name in ["default", *names]]
    model.files["tokenizer_config.json"]["chat_template"] = listed
    fields = convert(model).fields
    assert "kvkeep.added_keys" not in fields
    assert fields["tokenizer.chat_templates"] == sorted(names)

    folder = TinyCheckpoint().save(tmp_path) / "additional_chat_templates"
    folder.mkdir()
    (folder / "tool_use.jinja").write_text("x")
    added = convert(tmp_path).fields["kvkeep.added_keys"]
    assert added == ["tokenizer.chat_template.tool_use", "tokenizer.chat_templates"]
