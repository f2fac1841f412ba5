import pytest

from stallwatch import ConfigError, load_config

SETTINGS = '[detection]\nrepeats = 6\n\n[detection.task_types."café"]\nturn_multiple = 5\n'


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, encoding="utf-8"):
        (tmp_path / "stallwatch.toml").write_bytes(text.encode(encoding))

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(write, encoding, newline):
    write(SETTINGS.replace("\n", newline), encoding)
    rules = load_config().detection.rules_for("café")
    assert (rules.repeats, rules.turn_multiple) == (6, 5)


def test_flags_beat_variables_and_variables_beat_the_file(write, monkeypatch):
    write(SETTINGS + '[store]\ndata = "from-file"\n')
    monkeypatch.setenv("STALLWATCH_DETECTION__REPEATS", "8")
    monkeypatch.setenv("STALLWATCH_DATA", "from-variable")
    assert (load_config().detection.repeats, load_config().store.data) == (8, "from-variable")
    assert load_config(None, {"store.data": "from-flag"}).store.data == "from-flag"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[detection]\nrepeets = 3", "unknown key `detection.repeets`; did you mean `detection.repeats`"),
        ("[detecton]", "did you mean `detection`"),
        ("repeats = 3", "did you mean `detection.repeats`"),
        ("[detection.tools.poll]\nexemt = true", "did you mean `detection.tools.poll.exempt`"),
        ("[detection.budget]\nturn = 3", "did you mean `detection.budget.turns`"),
        ('[[destinations]]\ntype = "webhook"\nurll = "x"', r"did you mean `destinations\[0\].url`"),
        ("[detection]\nrepeats = 1", "stallwatch.toml: `detection.repeats`"),
        ("[detection\n", "stallwatch.toml: not valid TOML.*line 1"),
    ],
)
def test_a_mistake_is_named(write, text, message):
    write(text)
    with pytest.raises(ConfigError, match=message):
        load_config()


def test_a_misspelt_variable_is_named(write, monkeypatch):
    monkeypatch.setenv("STALLWATCH_DETECTION__REPEAT", "8")
    with pytest.raises(ConfigError, match="STALLWATCH_DETECTION__REPEAT: unknown key"):
        load_config()


def test_only_the_default_file_may_be_absent(write):
    assert load_config().detection.repeats == 4
    with pytest.raises(ConfigError, match=r"other\.toml: No such file"):
        load_config("other.toml")


def test_a_choice_among_fixed_words_may_be_in_any_letter_case(tmp_path):
    text = """
        policy.mode = "{}"
        destinations = [{{ type = "{}", name = "Ops", url = "http://127.0.0.1:9000/Hook" }}]
        routes = [{{ severity = ["{}"], to = "Ops" }}]
    """
    (tmp_path / "clean").write_text(text.format("observe", "webhook", "P1"))
    (tmp_path / "untidy").write_text(text.format("OBSERVE", "Webhook", "p1"))
    assert load_config(tmp_path / "untidy") == load_config(tmp_path / "clean")
